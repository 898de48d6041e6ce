"""A small Linux-like kernel in user space, on which a GPU driver in C runs.

`core` holds the kernel's C, `include` the Linux headers that drivers compile against, and `drm` the libraries
that DRM drivers need. `machine` loads the result into Python and connects it to a GPU. In the C, the prefix
`host_` refers to that machine, and a device is the GPU, as in Linux.
"""
