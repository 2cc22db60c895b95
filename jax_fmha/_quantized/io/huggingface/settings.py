"""A quantization config, with checked access to its fields."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jax_fmha._quantized.layout import MIN_BLOCK_SIZE


@dataclasses.dataclass(frozen=True)
class Settings:
    path: Path
    name: str  # Where in the file, for errors. Empty or with a final dot.
    fields: dict[str, Any]
    tensor: str  # One that depends on them, for errors.

    def get(self, key: str, default: Any = None) -> Any:
        """A null is the same as no field."""
        return default if self.fields.get(key) is None else self.fields[key]

    def error(self, key: str, allowed: str) -> ValueError:
        return ValueError(
            f"{self.path}: {self.name}{key} must be {allowed}, but is {repr(self.get(key))[:200]}, so "
            f"{self.tensor} cannot be decoded; get the model in a supported format"
        )

    def choice(self, key: str, allowed: Sequence[Any], default: Any = None) -> Any:
        value = self.get(key, default)
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise self.error(key, " or ".join(map(str, allowed)))
        return allowed[allowed.index(value)]

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, [True, False], default)

    def section(self, key: str) -> "Settings":
        if not isinstance(fields := self.get(key) or {}, dict):
            raise self.error(key, "an object")
        return dataclasses.replace(self, name=f"{self.name}{key}.", fields=fields)

    def sections(self, key: str) -> list["Settings"]:
        parent = self.section(key)
        return [parent.section(name) for name in parent.fields]

    def group_size(self, default: int | None = None) -> int | None:
        """None is one group of all the inputs."""
        size = self.get("group_size", default)
        if not isinstance(size, int) or (size != -1 and size < MIN_BLOCK_SIZE):
            raise self.error("group_size", f"-1, or an integer of {MIN_BLOCK_SIZE} or more")
        return None if size == -1 else size

    def block_shape(self, key: str) -> tuple[int, int]:
        match self.get(key):
            case [int(outputs), int(inputs)] if outputs >= 1 and inputs >= MIN_BLOCK_SIZE:
                return outputs, inputs
        raise self.error(key, f"[outputs, inputs], with {MIN_BLOCK_SIZE} inputs or more")

    def check_distinct(self, key: str, sizes: Iterable[int | None]) -> None:
        """A layer's shapes show which size it has, provided that each size divides the next."""
        if any(b % a for a, b in itertools.pairwise(sorted(size for size in sizes if size))):
            raise self.error(key, "limited to group sizes that divide one another")
