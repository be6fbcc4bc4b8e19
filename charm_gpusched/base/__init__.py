"""Plumbing that every other folder may use: errors, settings, text, files and the event loop."""
