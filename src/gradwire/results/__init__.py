"""The result format and its files."""
