"""The recorder: admits a device, dry-runs the GPU stack against its GPU, and signs the recording."""
