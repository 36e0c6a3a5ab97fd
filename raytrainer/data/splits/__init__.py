"""Train, validation and test splits: loading, hold-out, folds and the audit."""
