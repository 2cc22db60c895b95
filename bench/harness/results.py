"""A suite's raw result, and its JSON file."""

import dataclasses
import importlib.metadata
import json
import platform
import re
from pathlib import Path
from typing import Any

import jax

OURS = "ours"  # The name of each contender that is under test starts with this.

_PACKAGES = re.compile(
    r"jax|flax|keras|equinox|optax|torch$|flash.attn|tokamax|bitsandbytes|nvidia.(cudnn|cuda.nvrtc)"
)


@dataclasses.dataclass(frozen=True)
class Entry:
    """One contender's measurement."""

    seconds: float  # For one call.
    errors: dict[str, float]  # Relative, by the name of the result.
    figures: dict[str, Any]  # What else the suite's tables need, such as a call's FLOPs.


@dataclasses.dataclass(frozen=True)
class Row:
    """The contenders that took turns on one case."""

    case: str
    params: dict[str, Any]  # What the tables need to know of the case.
    tolerance: float
    group: str = ""  # The rows of a group share a printed table, a mean and a panel of the plot.
    unranked: list[str] = dataclasses.field(default_factory=list)  # Peers that `speedup` leaves out.
    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)  # Who did not run, and why.

    def wrong_results(self, name: str) -> dict[str, float]:
        return {result: x for result, x in self.entries[name].errors.items() if not x <= self.tolerance}

    @property
    def passed(self) -> bool:
        """Whether each contender of ours ran and was right."""
        failed = [*self.skipped, *filter(self.wrong_results, self.entries)]
        return not any(name.startswith(OURS) for name in failed)

    @property
    def peers(self) -> list[str]:
        """Those that ran, fastest first. One with a wrong result counts: leaving it out would flatter us."""
        peers = (name for name in self.entries if not name.startswith(OURS))
        return sorted(peers, key=lambda name: self.entries[name].seconds)

    @property
    def fastest_peer(self) -> str | None:
        return next((name for name in self.peers if name not in self.unranked), None)

    def speedup(self, name: str = OURS, over: str | None = None) -> float | None:
        """By default over the fastest peer. None unless both ran."""
        entry, baseline = self.entries.get(name), self.entries.get(over or self.fastest_peer or "")
        return baseline.seconds / entry.seconds if entry and baseline else None


def environment() -> dict[str, Any]:
    device = jax.devices()[0]
    installed = (found for found in importlib.metadata.distributions() if _PACKAGES.match(found.name or ""))
    return {
        "device": device.device_kind,
        "platform": device.platform,
        "platform_version": device.client.platform_version,
        "python": platform.python_version(),
        # By name, so that of two installed copies it is the one that imports.
        "packages": {name: importlib.metadata.version(name) for name in sorted({d.name for d in installed})},
    }


@dataclasses.dataclass
class Result:
    suite: str
    commit: str
    environment: dict[str, Any]
    rounds: int
    complete: bool = False  # The run had every case and pass, and reached its end.
    rows: list[Row] = dataclasses.field(default_factory=list)

    def to_json(self) -> str:
        """With a line for each row. JSON has no infinity or NaN, so they become strings."""
        strict = json.loads(json.dumps(dataclasses.asdict(self)), parse_constant=str)
        return json.dumps(strict, separators=(",", ":")).replace('{"case":', '\n{"case":') + "\n"

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"{self.suite}.draft"
        draft.write_text(self.to_json())
        draft.replace(draft.with_suffix(".json"))

    @classmethod
    def load(cls, path: Path) -> "Result":
        def entry(seconds: float, errors: dict[str, Any], figures: dict[str, Any]) -> Entry:
            return Entry(seconds, {result: float(x) for result, x in errors.items()}, figures)

        fields = json.loads(path.read_text())
        for row in fields["rows"]:
            row["entries"] = {name: entry(**x) for name, x in row["entries"].items()}
        return cls(**fields | {"rows": [Row(**row) for row in fields["rows"]]})
