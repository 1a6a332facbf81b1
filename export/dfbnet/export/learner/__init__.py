"""`dfbnet learn`: `schedule.py` says when, `round.py` does the work, and `loop.py` joins them.

Only a round imports torch, in a process of its own, so a learner that waits takes little memory.
"""
