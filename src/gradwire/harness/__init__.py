"""Times any benchmark's cases on a pool of ranks, and records the result."""
