"""Starts the `gradwire` command, also as `python -m gradwire`."""

from gradwire.system.imports import exit_if_a_library_fails


def main() -> None:
    """Loads the command line and runs it. If a library does not load, one line says which."""
    with exit_if_a_library_fails("gradwire: "):
        from gradwire.cli import main as cli
    cli.main()


if __name__ == "__main__":
    main()
