"""`gradwire allreduce`: times the all-reduce of a model's gradients, or of plain sizes."""
