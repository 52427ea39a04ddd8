"""Defines the result format, and computes statistics and comparisons from results."""
