"""The commands `add`, `queue` and `wait`: a queue of shell commands for each user and host."""
