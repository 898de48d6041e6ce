"""The hardware beneath the TEE. `interface` says what a platform offers, and `simulated` implements it."""
