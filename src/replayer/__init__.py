"""The format of recordings, their verifier, and the small loop that replays them in the TEE.

`c/` holds a second replayer, in freestanding C, for a real secure world. docs/formats.md specifies both.
"""
