"""Hosts a sealed model for users who connect to the TEE through its host, each over a channel of its own."""
