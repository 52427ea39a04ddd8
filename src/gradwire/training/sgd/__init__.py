"""Implements DistributedSGD, which starts its own ranks and runs the training loop on them."""
