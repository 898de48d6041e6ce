"""Holds the replayers in C and in Python to one specification, by vectors and by differential fuzzing.

Both are driven through the calls of `grt_replay.h`, each on a `Board` of its own.
"""
