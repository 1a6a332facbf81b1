"""Choosing thresholds, with a proof or without."""
