#!/bin/sh
# Writes the .env that docker-compose.yaml reads. Run again, it keeps every secret and every line
# of your own, and changes only the two paths and the context.
set -eu
env_file=$(cd "$(dirname "$0")/.." && pwd)/.env

refuse() {
    printf 'error: %s\n' "$1" >&2
    exit 2
}

warn_if_kubeconfig_has() {
    if grep -Eq "$1" "$kubeconfig"; then
        printf 'warning: the kubeconfig %s\n' "$2" >&2
    fi
}

absolute() {
    case $1 in
        /*) printf '%s' "$1" ;;
        *) printf '%s/%s' "$PWD" "$1" ;;
    esac
}

hex() {
    od -An -v -N"$1" -tx1 /dev/urandom | tr -d ' \n'
}

add_if_missing() {
    grep -Eq "^(export +)?$1 *=." "$draft" || printf '%s=%s\n' "$1" "$2" >> "$draft"
}

# Prints the value that an earlier run wrote for a name.
earlier() {
    [ ! -e "$env_file" ] || sed -n "s/^$1='\(.*\)'\$/\1/p" "$env_file"
}

# Prints the kubeconfig's current context, whether the file is YAML or JSON.
current_context() {
    tr -d '\r' < "$kubeconfig" | sed -nE \
        -e 's/^(.*[{,])? *"current-context" *: *"([^"]*)".*/\2/p' \
        -e "s/^current-context: *[\"']([^\"']*)[\"'] *(#.*)?\$/\1/p" \
        -e "s/^current-context: *([^\"'# ]( *[^# ]|#)*)( +(#.*)?)?\$/\1/p"
}

[ $# -eq 2 ] || [ $# -eq 3 ] || refuse "usage: $0 KUBECONFIG TEMPLATES_FOLDER [CONTEXT]"
kubeconfig=$(absolute "$1")
templates=$(absolute "$2")
{ [ -f "$kubeconfig" ] && [ -r "$kubeconfig" ]; } || refuse "cannot read the kubeconfig $1"
{ [ -n "$2" ] && [ -d "$templates" ]; } || refuse "the templates folder $2 does not exist"
case $kubeconfig$templates in
    *[\'\\[:cntrl:]]*) refuse "a path in .env can hold no quote, backslash or line break" ;;
esac

# The workers stay with one context, since kubectl may change the current one during a study.
# For the same reason, running this again for the same file keeps the context that it chose.
context=${3-}
if [ -z "$context" ] && [ "$(earlier COTENANT_KUBECONFIG)" = "$kubeconfig" ]; then
    context=$(earlier COTENANT_KUBE_CONTEXT)
fi
[ -n "$context" ] || context=$(current_context)
case $context in
    '') refuse "the kubeconfig $1 has no current context; name one as the third argument" ;;
    *[\'\"\\[:cntrl:]]*) refuse "a context's name can hold no quote, backslash or line break" ;;
esac

warn_if_kubeconfig_has '(client-certificate|client-key|certificate-authority|tokenFile)"?:' \
    "names other files, which the containers lack; see: kubectl config view --flatten"
warn_if_kubeconfig_has '(^|[ "])exec"?:' \
    "logs in through a program, which the image lacks; use a service account's token"
warn_if_kubeconfig_has 'https?://(127\.|localhost|0\.0\.0\.0|\[::1\])' \
    "names a server on loopback, which in a container is the container itself"

# The file is written aside and then renamed, so that an interruption loses no secret.
umask 077
draft=$(mktemp "$env_file.XXXXXX")
trap 'rm -f "$draft"' EXIT
if [ -e "$env_file" ]; then
    awk '!/^COTENANT_(KUBECONFIG|KUBE_CONTEXT|TEMPLATES_FOLDER)=/' "$env_file" > "$draft"
fi
for name in ADMIN POSTGRES AIRFLOW_DB WAREHOUSE ANALYST BROKER; do
    add_if_missing "COTENANT_${name}_PASSWORD" "$(hex 16)"
done
add_if_missing COTENANT_API_SECRET "$(hex 32)"
add_if_missing COTENANT_JWT_SECRET "$(hex 64)"
add_if_missing COTENANT_FERNET_KEY "$(head -c 32 /dev/urandom | base64 | tr '+/' '-_')"
add_if_missing COTENANT_UID "$(id -u)"
printf "COTENANT_%s='%s'\n" \
    KUBECONFIG "$kubeconfig" KUBE_CONTEXT "$context" TEMPLATES_FOLDER "$templates" >> "$draft"
mv "$draft" "$env_file"
printf 'Wrote %s, for the context %s. Next: deploy/smoke.sh\n' "$env_file" "$context" >&2
