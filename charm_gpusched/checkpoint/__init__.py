"""Keeps results on disk, so that a rerun computes only what is missing."""
