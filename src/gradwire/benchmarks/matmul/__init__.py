"""`gradwire matmul`: times a multiplication by weights that another rank holds."""
