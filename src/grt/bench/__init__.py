"""The benchmarks behind `grt bench`: record, replay, service, sealed and training.

Each has a `measure`, which reports its progress by calling `say` and returns a dataclass whose fields are the
keys of `--json`. Its `preamble` and `tables` turn that into the text that docs/performance.md quotes. "The
paper" is "Safe and Practical GPU Computation in TrustZone". `stability` is a separate check, run with `python
-m`.
"""
