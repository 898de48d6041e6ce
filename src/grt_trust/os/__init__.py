"""Low-level helpers that all of grt's processes share.

They cover message framing, compression, text encodings, memory files, resource limits and the sandbox.
"""
