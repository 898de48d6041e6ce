"""The host's side of the TEE: starting its process, and sending it commands."""
