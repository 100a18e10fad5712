"""Fuzz targets. Each module has `SEEDS`, `WORDS` for the mutator, and `check(data)`."""

PARSERS = ("config", "message", "packed", "record")
