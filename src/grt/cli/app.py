"""The whole command line, for programs that list its commands or run them in their own process."""

from grt.cli.commands import build_app

app = build_app()
