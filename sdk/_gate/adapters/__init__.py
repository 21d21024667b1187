"""The ways into the gate from inside a Python process: a file for each HTTP library, and what they share."""
