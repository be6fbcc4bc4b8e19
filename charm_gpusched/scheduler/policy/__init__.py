"""The rules for what follows from a result, a failure, a lost host or a user's command."""
