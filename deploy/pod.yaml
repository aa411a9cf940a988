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
      command: [tensorferry, up, --require-gpu, --arena=4GiB, "--http=0.0.0.0:7450", --, python, serve.py]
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
        - {name: gpu0, containerPort: 7450}
        - {name: gpu1, containerPort: 7451}
      # An HTTP probe takes one port, and so one worker. These name them all.
      startupProbe:
        exec: {command: [tensorferry, probe, gpu0, gpu1]}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 60
      readinessProbe:
        exec: {command: [tensorferry, probe, gpu0, gpu1]}
        periodSeconds: 5
        timeoutSeconds: 5
      livenessProbe:
        exec: {command: [tensorferry, probe, --live, gpu0, gpu1]}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 12 # `up` restarts a dead worker first
