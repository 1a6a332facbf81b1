"""Where rows live (a device), and what executes a graph on them (a back end)."""
