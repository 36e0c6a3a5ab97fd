"""Writes a trained model in formats that other tools load."""
