"""Decides which GPU and which CPUs each PE gets. Nothing here does I/O."""
