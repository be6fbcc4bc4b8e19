"""Decisions. Events and the time go in, commands come out; nothing here does I/O."""
