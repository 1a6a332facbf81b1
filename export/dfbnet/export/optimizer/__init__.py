"""`optimize` and `attach`: the search of `models/attach`, on the back end that will serve."""
