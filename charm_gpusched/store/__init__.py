"""Files: settings, status, commands, the event log and checkpoints."""
