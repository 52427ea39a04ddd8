"""Holds one file for each library that can move tensors between ranks."""
