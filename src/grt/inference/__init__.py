"""Running a model in the TEE on the caller's own inputs."""
