"""Encoders and heads on packed clips, loading their weights, and selecting their kernels."""
