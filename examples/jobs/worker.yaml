# Up to two processes, started when there are jobs for them, that share one copy of the weights.
runners:
  - name: embedder
    command: [python, jobs.py, --serve]
    channel: embed
    labels: [model=tiny-embedder]
    max: 2
    idle: 1m
