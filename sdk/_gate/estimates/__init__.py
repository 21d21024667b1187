"""How many tokens a request may use."""
