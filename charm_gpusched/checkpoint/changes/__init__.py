"""Finds out what saved results depend on, and refuses them once that has changed."""
