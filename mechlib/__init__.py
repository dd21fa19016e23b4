"""Shared instruments for four studies of what neural networks learn."""
