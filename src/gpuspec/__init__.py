"""The GPU's hardware manual as code: registers, page tables, job and shader encodings, and SKUs.

The simulator, the stack, the verifier and the debugging tools all take these definitions from here.
"""
