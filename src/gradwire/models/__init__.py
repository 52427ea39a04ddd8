"""From a model's name or file to the shapes of its gradients."""
