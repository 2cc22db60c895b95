"""Argument types that several commands share."""

import argparse


def size(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"expected a positive int under 2^31, but got {text!r}")
    return int(text)
