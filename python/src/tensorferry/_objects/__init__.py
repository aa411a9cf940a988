"""Python objects as passes. Pickle walks an object, and its tensors travel beside the pickle."""

from .packing import gpu_of, pack
from .unpacking import TRUSTED, copy_out, unpack

__all__ = ["TRUSTED", "copy_out", "gpu_of", "pack", "unpack"]
