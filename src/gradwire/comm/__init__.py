"""Moves tensors between ranks, through one interface that every backend implements.

`base.py` defines that interface, `Comm`, and `connect.py` returns one for a `Group` of ranks.
`backends/` holds the implementations, and `algorithms/` the all-reduce algorithms that `reducer.py`
runs on any of them.
"""
