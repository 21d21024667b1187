"""The connection to the sidecar, and what goes over it in the background."""
