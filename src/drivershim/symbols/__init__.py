"""The run-time half of the rewriter.

The C code in `runtime/` is linked with a rewritten driver, and tracks its symbolic values: register reads
whose results are not known yet. `bridge` passes that code's requests on to a `RegisterPort`.
"""
