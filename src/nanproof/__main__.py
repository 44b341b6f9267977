"""The `nanproof` command."""

import argparse
import sys
from collections.abc import Sequence

import nanproof_conformance

from . import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments`, or those of this process, name. Return its exit status."""
    parser = argparse.ArgumentParser(prog="nanproof")
    parser.add_argument("--version", action="version", version=f"nanproof {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "conformance",
        add_help=False,
        help="check nanproof on this machine's frameworks and devices",
    )
    _, options = parser.parse_known_args(arguments)
    return nanproof_conformance.main(options)


if __name__ == "__main__":
    sys.exit(main())
