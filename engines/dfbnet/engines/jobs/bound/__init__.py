"""How a job proves that its output is within the bound. Start at `evidence.py`.

Nothing here touches a file or a chain, so stored scores can replay it.
"""
