"""Saves and loads a replica's state in the checkpoint format."""
