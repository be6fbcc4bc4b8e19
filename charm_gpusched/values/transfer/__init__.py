"""Copies large values from one host to another."""
