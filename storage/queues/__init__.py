"""What waits in the ledger on its way to history or the webhook."""
