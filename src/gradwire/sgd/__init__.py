"""DistributedSGD: a launcher and a DistributedOptimizer, for those with no loop of their own."""

from gradwire.sgd.driver import DistributedSGD

__all__ = ["DistributedSGD"]
