"""Runs the Go producer beside this file, and reads its images in place."""

import subprocess
from pathlib import Path

import numpy as np

import tensorferry
import tensorferry.testing

FRAMES = 3

with tensorferry.testing.workers("camera"), tensorferry.connect("camera") as client:
    # A producer may exit once its passes are accepted: they wait in the worker.
    subprocess.run(["go", "run", "."], cwd=Path(__file__).parent, check=True)

    for _ in range(FRAMES):
        with client.recv("frames", timeout=10) as p:
            frame, image = int(p.metadata["frame"]), p["image"]  # a read-only view of what Go wrote
            y, x = np.indices(image.shape)
            assert np.array_equal(image, (x + y + frame) % 256)
            print(f"frame {frame}: {image.dtype} {list(image.shape)}, as Go drew it")
