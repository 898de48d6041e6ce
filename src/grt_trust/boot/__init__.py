"""The boot layer, which measures the rest of a device's or a recorder's code and derives that code's keys.

It is the only code that reads a machine's secret, and is hashed apart from the rest. To keep that hash
complete, it imports nothing else of grt_trust except `errors`, which is measured with it.
`measured_boot.boot` is its entry point.
"""
