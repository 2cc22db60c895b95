"""What the examples' command lines share."""

import argparse
import contextlib
import math
import sys
from collections.abc import Iterator


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, but got {text}")
    return int(text)


def non_negative(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and 0 or more, but got {text}")
    return float(text)


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"must be from 0 to 2^31 - 1, but got {text}")
    return int(text)


def report(message: str) -> None:
    """Prints to stderr, so that stdout has only the generated text."""
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def reporting_bad_input(parser: argparse.ArgumentParser) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        parser.error(str(error))
