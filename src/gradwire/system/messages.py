"""Prints the command's own messages, apart from its results and from a watched job's output."""

import sys


def print_message(message: str) -> None:
    print(f"gradwire: {message}", file=sys.stderr, flush=True)
