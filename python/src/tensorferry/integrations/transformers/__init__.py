"""A prefix cache for the `generate` of transformers."""

from ._prefix_cache import PrefixCache

__all__ = ["PrefixCache"]
