"""Loads the examples' text: as one string, or as documents of bytes packed into random training batches."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

BLANK_LINES = re.compile(rb"(\r?\n){3,}")  # Two or more: one only ends a paragraph.


class Text(NamedTuple):
    data: np.ndarray  # The documents' bytes, end to end.
    ends: np.ndarray  # Each document's end offset in `data`.


class Batch(NamedTuple):
    """Arrays `[batch, context + 1]`: the extra byte is the last position's target."""

    tokens: np.ndarray
    segment_ids: np.ndarray | None  # Each byte's document. None makes each row one document.


def read_prose(path: Path | None) -> str:
    """A file, or the topics of the Python reference."""
    if path is None:
        return "".join(topics.values())
    data = path.read_bytes()
    try:
        # JSON's rule tells UTF-8, UTF-16 and UTF-32 apart. The wrapper translates the line ends.
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be saved as UTF-8 or UTF-16: {error}") from error


def load_text(path: Path | None, context: int, separator: re.Pattern[bytes] = BLANK_LINES) -> Text:
    """A file, in which a document ends with each `separator`, or the topics of the Python reference."""
    if path:
        data = path.read_bytes()
        ends = [match.end() for match in separator.finditer(data) if match.group()]
    else:
        documents = [topic.encode() for topic in topics.values()]
        data, ends = b"".join(documents), np.cumsum(list(map(len, documents))).tolist()
    if len(data) <= context:
        raise ValueError(
            f"{path or 'the default text'} has {len(data):,} bytes, "
            f"but a context of {context:,} needs at least {context + 1:,}"
        )
    text = Text(np.frombuffer(data, np.uint8), np.unique([*ends, len(data)]))
    if len(text.ends) == len(data):
        raise ValueError(f"each document of {path} has one byte, which leaves nothing to predict")
    return text


def random_batches(text: Text, batch: int, context: int, seed: int) -> Iterator[Batch]:
    """Endless batches. A row is a random span of the text, so documents fill it with no padding."""
    generator = np.random.default_rng(seed)
    while True:
        offsets = generator.integers(len(text.data) - context, size=(batch, 1)) + np.arange(context + 1)
        yield Batch(text.data[offsets], np.searchsorted(text.ends, offsets, side="right").astype(np.int32))
