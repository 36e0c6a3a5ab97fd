"""Audio decoding, reading and probing."""
