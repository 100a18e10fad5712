"""The benchmarks behind `xferkit bench`: any plugin by its hooks, vLLM, its pairs, and a trace."""
