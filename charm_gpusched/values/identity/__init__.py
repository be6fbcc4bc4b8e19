"""Identifies values and code by their content, in the same way in every process and release."""
