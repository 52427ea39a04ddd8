"""Holds one folder for each benchmark."""
