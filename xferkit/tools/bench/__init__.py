"""The benchmarks behind `xferkit bench`."""
