"""Reduces tensors in 8 or 4 bits, with error feedback."""
