"""Describes the all-reduce algorithms and their traffic as data, without torch."""
