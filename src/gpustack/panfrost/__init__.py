"""What Linux's panfrost needs around it to serve the runtime. None of its own source is here."""
