"""The steps of `doctor --bench`. Each module's `run` is called in a child process."""
