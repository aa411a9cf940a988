"""A storage back end for SGLang's hierarchical cache."""

from ._storage import TensorferryStorage

__all__ = ["TensorferryStorage"]
