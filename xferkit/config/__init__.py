"""Config files, the core's settings, plugins' options, and the `Config` that holds them all."""
