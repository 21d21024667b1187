"""What each instrumentation's spans, logs and metrics say of a call."""
