#!/usr/bin/env bash
# The baseline for cotenant: two servers, each pinned to its own cores, and one AIPerf call for
# each server and level. It neither verifies the mode nor samples telemetry.
# plain_script.py sets the variables. $OUT gets AIPerf's files, and `held` with the start and end.
set -euo pipefail

pod() { # NAME CPU_REQUEST MORE_KEYS COMMAND...
  local name=$1 cpu=$2 more=$3 words="" mounts="" volumes="" number=0
  shift 3
  for word; do words+="'$word', "; done
  while read -r path; do
    mounts+="{name: v$((++number)), mountPath: '$path', readOnly: true}, "
    volumes+="{name: v$number, hostPath: {path: '$path'}}, "
  done <<<"$HOST_PATHS"
  cat <<YAML
---
apiVersion: v1
kind: Pod
metadata: {name: $name, labels: {plain: $name}}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  volumes: [$volumes]
  containers:
    - {name: main, image: '$IMAGE', imagePullPolicy: IfNotPresent, command: [$words],
       resources: {requests: {cpu: $cpu}}, volumeMounts: [$mounts], $more}
YAML
}

server() { # NAME CORES
  local threads slots=$((${LEVELS##* } / 2))
  threads=$(tr , '\n' <<<"$2" | wc -l)
  pod "$1" 50m "env: [{name: OMP_NUM_THREADS, value: '$threads'}],
       readinessProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 1}" \
    taskset --cpu-list "$2" "$SERVER" --model "$MODEL" --alias model --host 0.0.0.0 --port 8000 \
    --threads "$threads" --parallel $slots --ctx-size $((slots * CONTEXT)) --no-cache-prompt \
    --cache-ram 0 --no-ui --offline
}

profile() { # SERVER ADDRESS LEVEL MORE_FLAGS...
  # The constant rate keeps AIPerf's closed loop from spinning on a core, as it does in cotenant.
  kubectl exec load -- taskset --cpu-list "$LOAD_CORES" "$AIPERF" profile --model model \
    --tokenizer "$TOKENIZER" --url "http://$2:8000" --endpoint-type chat --streaming \
    --use-server-token-count --extra-inputs ignore_eos:true --connection-reuse-strategy never \
    --no-gpu-telemetry --no-server-metrics --ui-type none --workers-max 1 --record-processors 1 \
    --isl "$TOKENS_IN" --osl "$TOKENS_OUT" --random-seed 42 --concurrency $(($3 / 2)) \
    --request-rate 200 --arrival-pattern constant --benchmark-duration "$DURATION" \
    --benchmark-grace-period 120 --artifact-dir "/tmp/out/$3/$1" "${@:4}"
}

start=$EPOCHREALTIME
{
  server a "$CORES_A"
  server b "$CORES_B"
  pod load 500m "workingDir: /tmp, env: [{name: HOME, value: /tmp}]" sleep infinity
} | kubectl create -f -
kubectl wait --for=condition=Ready --timeout=300s pod/a pod/b pod/load
read -r a b <<<"$(kubectl get pod a b -o 'jsonpath={.items[*].status.podIP}')"

warm_up=(--warmup-request-count 2)
for level in $LEVELS; do
  profile a "$a" "$level" "${warm_up[@]}" &
  profile b "$b" "$level" "${warm_up[@]}"
  wait $!
  warm_up=()
done

kubectl delete pod a b
echo "$start $EPOCHREALTIME" >"$OUT/held"
kubectl exec load -- tar -C /tmp/out -c . | tar -C "$OUT" -x
kubectl delete pod load
