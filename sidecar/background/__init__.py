"""The sidecar's background jobs."""
