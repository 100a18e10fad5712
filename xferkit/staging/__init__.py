"""The values that callers pass, the memory that bytes go through, and the copies between them."""
