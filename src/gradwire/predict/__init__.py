"""`gradwire predict`: simulates training steps on hosts and links that are not at hand."""
