"""Other tools' logs, as results."""
