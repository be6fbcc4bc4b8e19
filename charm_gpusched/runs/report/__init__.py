"""Draws a run's record as one web page, or as a trace for Perfetto."""
