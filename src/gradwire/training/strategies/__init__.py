"""Holds one file for each way to keep the replicas in step."""
