"""The servers that peers.py compares."""
