"""Decoding and resizing JPEGs on a GPU."""
