"""Pure functions of results."""
