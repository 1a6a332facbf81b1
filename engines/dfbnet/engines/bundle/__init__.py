"""What a bundle holds, and how it is read and written."""
