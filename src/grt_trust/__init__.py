"""The security code that the TEE, the recorder and the host share.

It holds measured boot, trust policies and attestation, the TLS channel, the signed and encrypted file
formats, and process confinement. This file is measured as part of the boot layer, so it must import nothing.
"""
