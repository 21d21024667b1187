"""What the shim and the sidecar say to each other."""
