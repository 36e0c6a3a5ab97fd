"""Driver side of a run: preflight checks, launching and restarting workers, cross-validation."""
