"""`classify --out`: a batch job that can be resumed. Start at `job.py`."""
