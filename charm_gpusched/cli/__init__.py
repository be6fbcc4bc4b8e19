"""The charm-gpusched command."""
