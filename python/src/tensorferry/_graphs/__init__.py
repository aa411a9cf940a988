"""Requests to graphs, and the runners that serve their nodes."""
