"""Asking the rules what a policy would do."""
