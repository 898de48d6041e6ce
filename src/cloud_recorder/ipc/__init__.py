"""The messages and pipes between the server and its workers."""
