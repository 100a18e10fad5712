"""The plumbing that the store, the pushes and the adapters share: one of each."""
