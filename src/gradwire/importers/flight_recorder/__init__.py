"""Reads the dumps of torch's flight recorder, and finds the ranks that a hung job waits for."""
