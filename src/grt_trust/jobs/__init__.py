"""The formats of sealed jobs: manifests, approvals, encrypted streams and checkpoints.

In a sealed job, several parties have a TEE compute on a model and data that they have encrypted, so that
neither the host nor the other parties can read them. The TEE and `grt.sealed` both use this package.
"""
