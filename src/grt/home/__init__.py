"""Manages the home, the $GRT_HOME folder: its identities, its trust policy and attestation reports."""
