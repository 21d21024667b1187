"""The budget rules: accounts, holds, admission, and the life of a run."""
