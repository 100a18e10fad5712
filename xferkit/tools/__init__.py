"""The commands, and the work behind them. Each is a client of the core."""
