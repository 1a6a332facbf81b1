"""A bundle as Triton's clients see it: on dfbnet's own server, and inside a real Triton."""
