"""For tools that still ask for setup.py. The metadata is in pyproject.toml."""

from setuptools import setup

setup()
