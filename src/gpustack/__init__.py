"""The GPU software stack: a compiler, a runtime, a small Linux-like kernel and a C driver.

The recorder dry-runs this stack against a device's GPU, and `grt native` runs it on a local one. The stack
itself knows nothing of recording.
"""
