"""A Charm4py pool that keeps every GPU of every host working."""
