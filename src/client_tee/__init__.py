"""The TEE process: boots, owns the GPU, keeps secrets and serves the host's commands."""
