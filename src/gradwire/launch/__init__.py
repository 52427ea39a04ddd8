"""Starts ranks, calls functions on them, and ends them.

`pool.Pool` is the interface, and `local`, `external` and `ray` implement it. `external` and `ray`
may import `local`, and all three may import the modules beside this file, but never the reverse.
"""
