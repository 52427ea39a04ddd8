"""Declares the flags that several commands share, and parses and checks their values."""
