"""Keeping replicas in step: strategies, the optimizer that runs one, and checkpoints."""
