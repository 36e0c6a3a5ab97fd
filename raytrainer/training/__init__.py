"""Worker side of a run: the loop, the train step, data loading, the optimizer and evaluation."""
