"""The server's side of `--learn`: it samples traffic, runs a learner, and judges new versions."""
