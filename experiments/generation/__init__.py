"""Experiments on answering from private records."""
