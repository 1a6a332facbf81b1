"""`--workers`: front ends that read requests, around the one process that owns the models."""
