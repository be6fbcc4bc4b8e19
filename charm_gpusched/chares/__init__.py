"""Carries the core's commands out over Charm4py."""
