"""Reduce and scatter: the tiers of an exact sum, and tables for narrow rows."""
