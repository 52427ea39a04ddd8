"""Holds the `gradwire` program, and the commands that start no ranks."""
