"""The support matrix: every kind of machine that the manifests know, and how far each has been tested."""
