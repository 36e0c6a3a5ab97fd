"""User-facing output: progress, summaries, `report.html`, comparisons and experiment trackers."""
