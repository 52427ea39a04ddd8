"""`gradwire import`: reads other tools' logs as results, and judges their bandwidth."""
