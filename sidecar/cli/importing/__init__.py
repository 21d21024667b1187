"""`killcord import`'s way from files to a sidecar."""
