"""The user's home folder: identities, the trust policy, and attestation reports."""
