"""Makes the findings that any result can have, whichever command wrote it."""
