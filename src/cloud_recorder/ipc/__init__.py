"""The messages and pipes between the recorder's processes: its server, fork server, workers and runners."""
