"""Starts ranks as Ray actors."""
