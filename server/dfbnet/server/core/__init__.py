"""Images, options and a deadline in; answers out. It knows no transport. Start at `engine.py`."""
