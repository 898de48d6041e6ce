"""The boot layer: the only code that sees a machine's secret. It measures the rest, and derives its keys."""
