"""Downloads from the Hugging Face hub."""

from pathlib import Path

import huggingface_hub


def download(name: str, patterns: list[str]) -> Path:
    """The cached folder of a repository, with its files that match."""
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} is no folder, and the hub did not give it: {error}") from error
