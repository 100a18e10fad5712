"""Real vLLM on one GPU: xferkit beside vLLM's own offloading connectors, and beside none.

Each contender is an engine in a process of its own. They are all up at once and take turns, so they
meet the same machine. Those that do not fit on the GPU together run in heats, each with xferkit.
Only those start that the chosen cases need.
"""
