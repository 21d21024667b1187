"""Writing, merging and expiring history."""
