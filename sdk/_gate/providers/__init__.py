"""The model APIs that the gate knows, a file for each provider."""
