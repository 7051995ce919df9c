"""Compiled generation."""
