"""The tunnel's messages, and the device's half of it: runs commits and keeps memory in step."""
