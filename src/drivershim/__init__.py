"""The cloud's half of the tunnel: the driver rewriter, deferral, prediction and memory sync."""
