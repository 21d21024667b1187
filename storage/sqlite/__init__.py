"""The default ledger, in one file."""
