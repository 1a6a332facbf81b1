"""What thresholds cost and gain on a sample of images."""
