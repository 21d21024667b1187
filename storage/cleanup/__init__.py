"""How finished rows leave the ledger."""
