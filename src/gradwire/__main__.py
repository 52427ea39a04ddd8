"""Lets `python -m gradwire` run the command."""

from gradwire.cli.main import main

main()
