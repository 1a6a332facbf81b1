"""The decision rule, and the loop that applies it. Start at `decision.py`, then `chain.py`."""
