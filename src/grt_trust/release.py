"""The release's number. It lives in measured code, so that an attestation can vouch for it."""

VERSION = "0.2.0"
