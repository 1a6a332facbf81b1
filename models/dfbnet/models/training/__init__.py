"""`dfbnet train`. Start at `run.py`."""
