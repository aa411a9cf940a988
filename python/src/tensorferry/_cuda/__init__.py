"""Naming GPUs and their streams. The compiled module does the copies."""
