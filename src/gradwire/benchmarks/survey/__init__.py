"""`gradwire survey`: runs the doctor and every benchmark briefly, into one result."""
