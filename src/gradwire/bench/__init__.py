"""The one timing loop, its coordinator, and one file per benchmark."""
