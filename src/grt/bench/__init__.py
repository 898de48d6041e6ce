"""The benchmarks behind `grt bench`: record, replay, service, sealed, training, devices and language.

Each has a `measure`, which reports its progress by calling `say` and returns a dataclass whose fields are the
keys of `--json`. Its `preamble` and `tables` turn that into text. "The paper" is "Safe and Practical GPU
Computation in TrustZone". `stability`, `platforms` and `first_recording` are run with `python -m`.
"""
