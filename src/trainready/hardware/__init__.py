"""What machine this is: the probe, the detector, and the manifests of known hardware."""
