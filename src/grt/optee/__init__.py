"""The host's side of the platform `optee`: it builds a machine with a secure world, and runs it under QEMU.

Nothing here is trusted. What runs in the secure world is in `client_tee/optee` and `replayer/c`.
"""
