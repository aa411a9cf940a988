# The pool gives each of three workers a range of the model's layers, in proportion to its memory.
name: layers
inputs: [tokens]

walks:
  generate:
    - loop: next
      max: 32
      body:
        - node: model
          memory: 300MiB
          layers: 30
          stages: 3
          inputs: [tokens] # of the first stage: the prompt, and then each new token
          carry: [hidden] # from each stage to the next
          outputs: {tokens: [model, client]} # of the last stage

placement:
  - {nodes: [model], replicas: 1}
