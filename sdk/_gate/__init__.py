"""One model call's way through: its worst case is held before it leaves, and settled from its reply."""
