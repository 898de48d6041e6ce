"""The GPU stack that gets dry-run: compiler, runtime, kernel and driver. It knows nothing of recording."""
