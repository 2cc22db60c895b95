"""The optional arrays of an attention call."""

from collections.abc import Mapping
from typing import NamedTuple

from jax import Array


class Extras(NamedTuple):
    """Each has as many batch dims as the query, and any of them may have size 1. With a float64 query,
    float32 here stands for float64."""

    bias: Array | None = None  # Floats [..., N|1, T|1, S|1].
    mask: Array | None = None  # bool [..., N|1, T|1, S|1].
    query_lengths: Array | None = None  # int32 [...]; a back end clamps it to [0, T].
    key_lengths: Array | None = None  # int32 [...]; a back end clamps it to [0, S].
    query_offset: Array | None = None  # int32 [...]; a back end clamps it to +-MAX_OFFSET.
    query_segments: Array | None = None  # int32 [..., T].
    key_segments: Array | None = None  # int32 [..., S]; given with `query_segments`, or not at all.
    scale: Array | None = None  # float32 [...], in place of the options' own.
    slopes: Array | None = None  # float32 [..., N].
    sinks: Array | None = None  # float32 [..., N].
    seeds: Array | None = None  # uint32 [..., N|1, 2]: Philox's key for each head's dropout.
    origins: Array | None = (
        None  # int32 [..., N, 3]: the batch, head and first key, as a user's function counts them.
    )
    tables: Mapping[str, Array] = {}  # [..., size]: what those functions close over.

    def by_name(self) -> dict[str, Array]:
        fields = self._asdict()
        return {name: x for name, x in (fields.pop("tables") | fields).items() if x is not None}


MAX_OFFSET = 2**29
