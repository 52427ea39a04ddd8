"""Detects training loops that would make the replicas differ or hang."""
