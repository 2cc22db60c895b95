"""Progress lines. They go to stderr, which leaves stdout to the tables."""

import sys
import time

_START = time.monotonic()


def progress(message: str) -> None:
    print(f"[{time.monotonic() - _START:4.0f} s] {message}", file=sys.stderr, flush=True)
