"""A Mali job-manager driver in plain C, whose register accesses follow those of Arm's kbase driver.

It runs on `gpustack.kernel`. `sources` finds and builds its C, and `uapi` mirrors its ioctls in Python.
"""
