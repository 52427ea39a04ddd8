"""Splits gradients and optimizer state among the ranks, for the parameter server."""
