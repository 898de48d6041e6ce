"""What the host and the TEE must agree on. The host imports nothing else of the TEE."""
