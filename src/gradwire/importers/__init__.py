"""`gradwire import`: reads profiler traces, flight-recorder dumps and other tools' logs."""
