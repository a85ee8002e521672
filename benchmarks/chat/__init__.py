"""Token quotas, budgets and CPU time with a chat endpoint."""
