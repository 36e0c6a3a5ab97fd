"""Inference on clips of any length, shared by validation, evaluation and prediction."""
