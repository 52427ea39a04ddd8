"""`gradwire doctor`: checks a cluster's hosts, versions and links."""
