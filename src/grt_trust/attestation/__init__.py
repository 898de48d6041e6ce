"""Deciding whom to trust: policies, the appraisal of certificate chains, reports, and authorities."""
