"""Results as text. Nothing here measures."""
