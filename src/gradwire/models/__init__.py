"""Turns the value of `--model` into the shapes of its gradients, or into a replica to train."""
