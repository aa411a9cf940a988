# Guided denoising: three branches predict the noise at once, each on its own worker.
name: diffusion
inputs: [latents, text, image]

walks:
  denoise:
    - loop: steps
      max: 49
      body:
        - parallel:
            - {node: plain, inputs: [latents], outputs: {noise: combine.plain}}
            # Only the request feeds text and image, so the loop holds them.
            - {node: with_text, inputs: [latents, text], outputs: {noise: combine.with_text}}
            - {node: with_image, inputs: [latents, image], outputs: {noise: combine.with_image}}
        - node: combine
          inputs: [latents, plain, with_text, with_image]
          outputs:
            latents: [plain, with_text, with_image, combine]
      final:
        latents: client

workers:
  a: &small {arena: 64MiB}
  b: *small
  c: *small

placement:
  - {nodes: [plain, combine], workers: [a], command: python3 diffusion.py}
  - {nodes: [with_text], workers: [b], command: python3 diffusion.py}
  - {nodes: [with_image], workers: [c], command: python3 diffusion.py}
