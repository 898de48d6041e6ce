"""The format of recordings, their verifier, and the small loop that replays them in the TEE."""
