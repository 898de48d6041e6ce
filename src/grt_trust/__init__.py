"""Identities, the TLS channel and signed formats."""
