"""`python -m jax_fmha`."""

import argparse
import sys
from collections.abc import Sequence

from jax_fmha import __version__
from jax_fmha._cli import cache, doctor, precompile
from jax_fmha._cli.bench import command as bench


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(prog="python -m jax_fmha")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, dest="command")
    for name, module in {"doctor": doctor, "bench": bench, "cache": cache, "precompile": precompile}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
    given = parser.parse_args(arguments)
    try:
        return given.run(given)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"{parser.prog} {given.command}: error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
