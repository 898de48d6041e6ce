"""What every process needs from the operating system: pipes, memory files, limits and a sandbox."""
