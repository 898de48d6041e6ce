"""Runs models in the TEE on the caller's own inputs, for both the Python API and the command line."""
