"""Counting each call once, in any order of arrival."""
