"""Starts ranks on this machine, on emulated hosts if asked."""
