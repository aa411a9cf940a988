# A language model makes audio codes, and a vocoder on another worker turns them into sound as they come.
name: speech
inputs: [prompt]

walks:
  prompt:
    - node: prefill
      inputs: [prompt]
      outputs:
        token: [persist, vocoder.codes, client]
        state: persist
  generate:
    - loop: tokens
      max: 400
      body:
        - node: decode
          speculate: true
          inputs: [token, state]
          outputs:
            token: [decode, vocoder.codes, client]
            state: decode # so it never leaves the runner
  vocode:
    - node: vocoder
      inputs: [codes]
      outputs:
        audio: client

partitions:
  language: [prompt, generate]
  sound: [vocode]

streams:
  vocoder.codes: {sliding: [28, 7]}

workers:
  llm: {arena: 64MiB}
  codec: {arena: 64MiB}

placement:
  - {nodes: [prefill, decode], workers: [llm], command: python3 speech.py}
  - {nodes: [vocoder], workers: [codec], command: python3 speech.py}
