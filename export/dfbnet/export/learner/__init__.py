"""`dfbnet learn`: `schedule.py` says when, `round.py` does the work, and `loop.py` joins them.

Only a round imports torch, in a child process, so a waiting learner takes little memory.
"""
