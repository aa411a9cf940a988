"""Dtypes, and what counts as a tensor. The compiled module calls these for all that is unusual."""
