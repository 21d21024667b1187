"""The `killcord` command."""
