"""What a policy says: budgets, limits and prices."""
