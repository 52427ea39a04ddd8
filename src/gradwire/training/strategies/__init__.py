"""Holds one file for each strategy, which is a way to keep the replicas synchronised."""
