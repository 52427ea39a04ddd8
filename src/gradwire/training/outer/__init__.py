"""Holds the parts of `diloco`: the shared weights, their optimizer, and a worker's own state."""
