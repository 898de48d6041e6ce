"""Decides whom to trust. It holds policies, the appraisal of certificate chains, and authorities."""
