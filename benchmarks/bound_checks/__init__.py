"""The subcommands of bound.py. The tests of the statistics use these too."""
