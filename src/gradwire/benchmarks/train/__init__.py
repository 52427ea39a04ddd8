"""`gradwire train`: times training steps under each strategy."""
