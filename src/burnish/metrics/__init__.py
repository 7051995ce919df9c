"""Scores of predictions. Each takes all of them at once, so no batch size can change it."""
