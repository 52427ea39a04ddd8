"""Trains replicas in step: DistributedOptimizer, DistributedSGD, plans and checkpoints."""
