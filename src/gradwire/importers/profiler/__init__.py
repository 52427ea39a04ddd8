"""Reads the traces of torch.profiler, and turns them into the steps of a job."""
