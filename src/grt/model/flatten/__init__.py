"""Turns a model with fixed shapes into a flat list of GPU operators, with no branch, loop or call."""
