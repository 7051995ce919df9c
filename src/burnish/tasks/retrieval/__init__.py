"""Dual-encoder retrieval: training, ranking and search."""
