"""What the protocol's tables lack: locks, threads, a clock, channels and memory."""
