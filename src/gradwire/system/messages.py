"""Prints progress and errors on standard error, marked as coming from Gradwire."""

import sys


def print_message(message: str) -> None:
    print(f"gradwire: {message}", file=sys.stderr, flush=True)
