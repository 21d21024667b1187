"""Charging what telemetry reports after the fact."""
