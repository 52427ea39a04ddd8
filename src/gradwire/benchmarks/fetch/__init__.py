"""Holds what `transfer` and `matmul` share: two ranks, of which one fetches from the other."""
