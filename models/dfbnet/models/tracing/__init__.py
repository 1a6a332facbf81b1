"""Someone else's network, as a list of operators that runs without their code."""
