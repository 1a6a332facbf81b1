"""Where rows live: in the host's memory, or in a GPU's."""
