"""Queues that stand in for those of multiprocessing."""
