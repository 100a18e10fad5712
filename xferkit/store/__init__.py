"""Saving and loading: the record format, the directory format, tiers and jobs."""
