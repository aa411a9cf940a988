# A layer split by columns over 2 ranks feeds one split by rows over 4.
name: sharded
inputs: [x]

walks:
  forward:
    - {node: up, inputs: [x], outputs: {hidden: down}}
    - {node: down, inputs: [hidden], outputs: {partial: client}}

sharded:
  hidden: 1 # each rank has some of the features
  partial: 0 # each rank has one term of the sum

workers:
  a: &small {arena: 16MiB}
  b: *small
  c: *small
  d: *small

placement:
  # Four workers in groups of two are two replicas. Each request takes one of them.
  - {nodes: [up], workers: [a, b, c, d], group: 2, command: python3 sharded.py}
  - {nodes: [down], workers: [a, b, c, d], group: 4, command: python3 sharded.py}
