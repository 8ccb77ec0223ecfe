"""Identifies the machine: the probe, the detector, and the manifests of known hardware."""
