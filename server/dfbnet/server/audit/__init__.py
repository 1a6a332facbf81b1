"""Checking served answers against the main stream, and steering by what is found."""
