"""Helpers for child processes: their variables, their descriptors, and making sure they end."""
