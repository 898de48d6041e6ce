"""A small Linux-like kernel in user space, which hosts a C driver."""
