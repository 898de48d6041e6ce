"""Decides whom to trust. It holds policies, the appraisal of certificate chains, reports and authorities."""
