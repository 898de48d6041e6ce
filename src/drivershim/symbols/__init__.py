"""The run-time half of the rewriter: symbolic values inside the driver, and their way out to a port."""
