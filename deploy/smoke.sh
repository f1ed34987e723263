#!/bin/sh
# Builds and starts docker-compose.yaml, checks that it works, and leaves it running.
# It starts nothing on your cluster.
set -eu
cd "$(dirname "$0")/.."

fail() {
    printf 'FAILED: %s\n' "$1" >&2
    exit 1
}

check() {
    claim=$1
    shift
    docker compose "$@" || fail "$claim. See: docker compose ps --all; docker compose logs"
    printf 'ok: %s\n' "$claim"
}

check_inside() {
    claim=$1 service=$2
    shift 2
    check "$claim" exec -T "$service" python -m cotenant.stack.compose_checks "$@"
}

[ -f .env ] || fail "there is no .env. Run: deploy/configure.sh KUBECONFIG TEMPLATES_FOLDER"
docker compose version > /dev/null || fail "this needs Docker, with its Compose plugin"

check "the Compose file is valid" config --quiet
check "the image is built" build
check "every service is healthy" up --detach --wait --wait-timeout 600
check_inside "the DAGs are present" api-server dags
check_inside "the analyst can read every view" api-server views
check_inside "both workers answer" scheduler workers worker-1 worker-2
for worker in worker-1 worker-2; do
    check_inside "$worker can use its mounts" "$worker" mounts
    check_inside "$worker finds its context in the kubeconfig" "$worker" context
done
printf 'Airflow is at http://%s (user admin; COTENANT_ADMIN_PASSWORD in .env)\n' \
    "$(docker compose port api-server 8080)"
