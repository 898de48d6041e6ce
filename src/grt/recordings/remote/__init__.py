"""The host's connection to a recorder. It carries only ciphertext, since TLS ends inside the TEE."""
