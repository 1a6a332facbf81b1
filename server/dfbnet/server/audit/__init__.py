"""Checking served answers against the main stream."""
