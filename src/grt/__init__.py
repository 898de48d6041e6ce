"""Private machine learning on a GPU inside a TEE."""
