"""Finding early exits for a model that stays as it is. Start at `pipeline.py`.

A *body* is a frozen network that gives features, a *head* turns those into logits, and the two
make a *candidate*. A *plan* is a few candidates in a row, before the main stream.
"""
