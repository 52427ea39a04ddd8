"""Describes this machine and what this process may use of it, and wraps the operating system."""
