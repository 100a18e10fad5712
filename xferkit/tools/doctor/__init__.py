"""The checks behind `xferkit doctor`."""
