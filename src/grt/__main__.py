"""Runs the command line, as `python -m grt`."""

from grt.cli import run_as_program

run_as_program()
