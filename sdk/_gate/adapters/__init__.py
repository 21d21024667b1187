"""The gate's hooks, one file per HTTP library."""
