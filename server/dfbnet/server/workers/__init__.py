"""`--workers`: processes that read requests, around the one that owns the models."""
