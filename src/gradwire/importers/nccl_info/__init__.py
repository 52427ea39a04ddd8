"""Reads what NCCL prints under NCCL_DEBUG=INFO, and finds the faults in it."""
