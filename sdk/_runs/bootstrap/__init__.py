"""The folder that a run puts on the PYTHONPATH of its child processes."""
