"""The columns of history and the names in spans, which the collector and history both use."""
