"""The HTTP service. Its public surface is its routes, and `dfbnet serve`."""
