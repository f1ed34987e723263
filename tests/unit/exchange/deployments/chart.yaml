---
# Source: shop/templates/secret.yaml
apiVersion: v1
kind: Secret
metadata:
  name: shop-hub
stringData:
  token: not-to-be-copied
---
# Source: shop/templates/settings.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: shop-settings
data:
  DTYPE: bfloat16
---
# Source: shop/templates/unused.yaml
---
# Source: shop/templates/router.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop-router
spec:
  template:
    spec:
      containers:
        - name: router
          image: example.com/router:3
---
# Source: shop/templates/assistant.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop-assistant
spec:
  replicas: 3
  template:
    metadata:
      annotations:
        nvidia.com/use-gputype: A100
    spec:
      schedulerName: volcano
      runtimeClassName: kata
      nodeSelector:
        pool: serving
      imagePullSecrets:
        - name: shop-registry
      securityContext:
        fsGroup: 2000
      initContainers:
        - name: templates
          image: example.com/fetch:1
          command: [fetch, --password, init-password-1]
          volumeMounts:
            - {name: work, mountPath: /out}
      containers:
        - name: server
          image: example.com/shop/vllm:2026.4
          command: [/bin/sh, -c]
          args:
            - >-
              /opt/venv/bin/vllm serve /models/assistant --served-model-name assistant support
              --port 9000 --gpu_memory_utilization=0.93 --max-model-len 8192 --dtype $DTYPE
              --enable-prefix-caching -tp 1 --api-key $(API_KEY) --chat-template '/etc/chat/a b.jinja'
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: shop-hub, key: token}
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: shop-hub, key: api}
            - name: CUDA_VISIBLE_DEVICES
              value: "3"
            - name: CUDA_MPS_ACTIVE_THREAD_PERCENTAGE
              value: "77"
            - name: TRACING_PASSWORD
              value: plain-password-1
            - name: VLLM_LOGGING_LEVEL
              value: WARNING
          envFrom:
            - configMapRef:
                name: shop-settings
          securityContext:
            privileged: true
          resources:
            limits:
              memory: 20Gi
              nvidia.com/gpu: 1
              nvidia.com/gpumem: 30000
          readinessProbe:
            httpGet: {path: /health, port: 9000}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: chat, mountPath: /etc/chat}
            - {name: work, mountPath: /work}
            - {name: mps, mountPath: /tmp/nvidia-mps}
        - name: proxy
          image: example.com/proxy:1
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: shop-models}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: chat
          configMap: {name: shop-chat, defaultMode: 0644}
        - name: work
          emptyDir: {}
        - name: mps
          hostPath: {path: /tmp/nvidia-mps}
