"""A suite's JSON file."""

import importlib.metadata
import json
import platform
import re
from typing import Any

import jax

from bench.harness.settings import Settings

_PACKAGES = re.compile(r"jax|flax|optax|torch$|flash.attn|bitsandbytes|nvidia.(cudnn|cuda.nvrtc)")


def _environment() -> dict[str, Any]:
    device = jax.devices()[0]
    installed = (found for found in importlib.metadata.distributions() if _PACKAGES.match(found.name or ""))
    return {
        "device": device.device_kind,
        "platform": device.client.platform_version,
        "python": platform.python_version(),
        # By name, so that of two installed copies it is the one that imports.
        "packages": {name: importlib.metadata.version(name) for name in sorted({d.name for d in installed})},
    }


class Record:
    """Rewritten after each row, so that a run cut short keeps what it measured."""

    def __init__(self, suite: str, settings: Settings) -> None:
        settings.out.mkdir(parents=True, exist_ok=True)
        self.path = settings.out / f"{suite}.json"
        self.rows: list[dict[str, Any]] = []
        self._contents = {"suite": suite, **_environment(), "rounds": settings.rounds, "rows": self.rows}

    def add(self, row: dict[str, Any], **totals: Any) -> None:
        self.rows.append(row)
        self._contents.update(totals)
        # JSON has no infinity or NaN, so they become strings.
        strict = json.loads(json.dumps(self._contents), parse_constant=str)
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(strict, indent=1) + "\n")
        draft.replace(self.path)
