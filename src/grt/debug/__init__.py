"""Tools for driver engineers: real GPUs' register traces, what a recording does, and timelines."""
