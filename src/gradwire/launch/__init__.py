"""Starting ranks, calling functions on them, and ending them."""
