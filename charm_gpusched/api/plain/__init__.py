"""The plain form: a pool for ordinary programs, with its Charm++ job behind a local socket."""
