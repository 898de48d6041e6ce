"""A simulated Mali job-manager GPU, which the TEE and the native baseline use in place of hardware.

It has the real GPU's registers, power domains, MMU and job slots, and runs in virtual time. `gpu` assembles
these blocks. An `engine` does the arithmetic of the shaders.
"""
