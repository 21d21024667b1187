"""Stages' checkpoints."""
