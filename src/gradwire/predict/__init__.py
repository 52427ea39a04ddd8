"""Simulates training steps on hosts and links that are not at hand, for `gradwire predict`."""
