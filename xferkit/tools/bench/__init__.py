"""The benchmarks behind `xferkit bench`: any plugin by its hooks, vLLM, a pair, and a trace."""
