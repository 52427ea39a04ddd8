"""The names of the ways to keep ranks in step, by kind."""

# What a plan can ask for.
OURS = ("ps", "allreduce", "simple")
# torch's own, and those with no synchronisation.
STOCK, ALONE = ("ddp", "zero"), ("none", "single")

TRAINED = (*OURS, *STOCK, *ALONE)
TUNED = (*OURS, "ddp")
PREDICTED = (*OURS, *STOCK, "fsdp")
