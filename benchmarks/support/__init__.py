"""What the benchmarks share. Some tests use these too."""
