"""The TEE process, which boots, owns the GPU, keeps secrets and serves the host's commands."""
