"""Checking answers against the main stream, steering by what is found, and counting the savings."""
