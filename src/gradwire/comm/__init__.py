"""What moves the bytes: one interface, and one file per backend."""
