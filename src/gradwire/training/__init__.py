"""Keeps replicas synchronised: DistributedOptimizer, DistributedSGD, plans and checkpoints."""
