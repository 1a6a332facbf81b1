"""Quantising the graphs of a bundle."""
