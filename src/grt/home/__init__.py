"""Manages the home, the $GRT_HOME folder: its identities and its trust policy."""
