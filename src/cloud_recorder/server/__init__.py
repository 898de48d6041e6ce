"""The recorder's server, which holds the keys: it admits devices, ends their TLS, and signs recordings."""
