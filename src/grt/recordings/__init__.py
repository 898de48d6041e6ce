"""Getting a recording: from the home's cache, or from a recorder."""
