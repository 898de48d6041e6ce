"""Sealed jobs, whose models and data the host cannot read."""
