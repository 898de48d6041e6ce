"""Derives the sealing keys of generations, by which an authority orders the code that it endorses.

Each generation's key is the hash of the next one's. So code can derive the keys of earlier generations from
its own, and never a later one's. Generation 0 stands apart: its key is the main layer's sealing secret.
"""

import hashlib

from grt_trust.boot.keys import derive_secret

LAST_GENERATION = 4095  # Booting takes one hash for each generation up to this one.


def generation_key(boot_layers_secret: bytes, generation: int) -> bytes:
    """Returns the key of a generation from 1 on. No main layer ever gets the secret that it starts from."""
    last = derive_secret(boot_layers_secret, b"", b"grt generations")
    return earlier_key(last, LAST_GENERATION - generation)


def earlier_key(key: bytes, steps: int) -> bytes:
    for _ in range(steps):
        key = hashlib.sha256(key).digest()
    return key
