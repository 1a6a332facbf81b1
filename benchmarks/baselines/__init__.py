"""The servers and batch loops that the benchmarks compare dfbnet with."""
