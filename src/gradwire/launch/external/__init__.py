"""Joins ranks that the user's own launcher started, such as torchrun, mpirun or srun."""
