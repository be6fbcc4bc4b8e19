"""The `exec` command, which runs a file of shell commands with a GPU for each."""
