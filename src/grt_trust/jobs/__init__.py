"""The formats of sealed jobs: manifests, approvals, encrypted streams and checkpoints."""
