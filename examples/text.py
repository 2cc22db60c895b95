"""Text as bytes, and random training batches of it."""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np


def load_text(path: Path | None, context: int) -> np.ndarray:
    """The bytes of a file, or of the language reference that ships with Python."""
    data = path.read_bytes() if path else "\n".join(topics.values()).encode()
    if len(data) <= context:
        raise ValueError(
            f"{path or 'the default text'} has {len(data):,} bytes, "
            f"but a context of {context:,} needs at least {context + 1:,}"
        )
    return np.frombuffer(data, np.uint8)


def random_batches(text: np.ndarray, batch: int, context: int, seed: int) -> Iterator[np.ndarray]:
    """Endless arrays `[batch, context + 1]`: the extra byte is the last position's target."""
    windows = np.lib.stride_tricks.sliding_window_view(text, context + 1)
    generator = np.random.default_rng(seed)
    while True:
        yield windows[generator.integers(len(windows), size=batch)]
