"""Serves a sealed model to users who arrive later: the host, the owner who releases it, and its users."""
