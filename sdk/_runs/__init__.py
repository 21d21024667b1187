"""Runs and agents in this process, and how they reach threads and other processes."""
