"""Runs tasks on one GPU: starts and supervises runner processes, or runs a task in place."""
