"""`gradwire transfer`: times how fast one rank fetches another's vector."""
