"""`gradwire tune`: searches for the fastest plan, and confirms it on fresh ranks."""
