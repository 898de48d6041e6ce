"""Plays the owner, the host and the users of a hosted model on one machine, each in its own processes."""
