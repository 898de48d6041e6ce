"""Implements `grt host`, which relays ciphertext between the parties of a hosted model and one TEE."""
