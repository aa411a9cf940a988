apiVersion: v1
kind: Pod
metadata:
  name: model
spec:
  # Workers serve only their own Unix user.
  securityContext: {runAsUser: 1000, runAsGroup: 1000, runAsNonRoot: true}
  # CUDA IPC needs both processes in one PID namespace.
  shareProcessNamespace: true
  # The model's own shutdown, and then the workers' drain-timeout.
  terminationGracePeriodSeconds: 90
  volumes:
    - {name: tensorferry, emptyDir: {}}
  containers:
    - name: model
      image: registry.example/model-with-tensorferry
      # The device plugin gives a GPU to one container only, so the workers run
      # in the model's. `up` starts the model once they are ready; at SIGTERM it
      # stops the model first, and then drains them.
      command: [tensorferry, up, --require-gpu, --arena=4GiB, "--http=0.0.0.0:9400", --, python, serve.py]
      env:
        - {name: TENSORFERRY_DIR, value: /run/tensorferry}
        - {name: TENSORFERRY_LOG_FORMAT, value: json}
      volumeMounts:
        - {name: tensorferry, mountPath: /run/tensorferry}
      resources:
        limits:
          nvidia.com/gpu: 2
          memory: 25Gi # 2 workers x (4 GiB of arena + 0.5 GiB), and 16 GiB for the model
      ports:
        - {name: gpu0, containerPort: 9400}
        - {name: gpu1, containerPort: 9401}
      # A probe takes one port, so two of them cover both workers at start-up.
      startupProbe:
        httpGet: {path: /readyz, port: gpu1}
        periodSeconds: 2
        failureThreshold: 60
      readinessProbe:
        httpGet: {path: /readyz, port: gpu0}
        periodSeconds: 2
      livenessProbe:
        httpGet: {path: /healthz, port: gpu0}
        periodSeconds: 10
        failureThreshold: 12 # `up` restarts a dead worker first
