"""Runs the command line, as `python -m grt`."""

from grt.cli import main

main()
