"""The layout on a file system that `file` and `hf3fs` share."""
