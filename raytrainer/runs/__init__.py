"""The run store: the run directory, checkpoints, the lease and the resume identity."""
