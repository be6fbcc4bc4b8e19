"""The core, which decides. Events and the time go in, and commands come out. It does no I/O."""
