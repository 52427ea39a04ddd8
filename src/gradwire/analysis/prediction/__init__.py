"""Step times on hardware that is not at hand."""
