"""The one source of the version: pyproject.toml reads it, and the Go module embeds this file."""

__version__ = "0.1.0"
