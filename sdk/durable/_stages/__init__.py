"""Stages: functions whose validated result is checkpointed."""
