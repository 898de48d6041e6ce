"""Obtains recordings, from the home's cache or from a recorder."""
