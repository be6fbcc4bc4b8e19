"""Takes a call from its arguments to its results, on the caller's side."""
