"""Runs and stages that could not finish."""
