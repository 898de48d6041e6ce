"""The host's way to a recorder. It carries only ciphertext."""
