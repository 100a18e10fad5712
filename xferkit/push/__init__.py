"""Pushes. `protocol` decides, `driver` acts, and `pushes` is what a connector holds.
`messenger` carries greetings and small messages in the same sessions."""
