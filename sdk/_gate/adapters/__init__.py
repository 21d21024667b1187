"""Where the gate stands in each HTTP library."""
