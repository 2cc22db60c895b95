"""The README, CONTRIBUTING.md and the pages of docs/, taken apart."""

import dataclasses
import re
from pathlib import Path

from tests.support.paths import ROOT

_FENCED = re.compile(r"^[ >]*(```|~~~)(.*?)\n(.*?)^[ >]*\1", re.DOTALL | re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Block:
    language: str
    line: int  # Of its first line of code.
    text: str


@dataclasses.dataclass(frozen=True)
class Page:
    path: Path

    @property
    def blocks(self):
        text = self.path.read_text()
        return [Block(x[2], text.count("\n", 0, x.start(3)) + 1, x[3]) for x in _FENCED.finditer(text)]

    @property
    def prose(self):
        return _FENCED.sub("", self.path.read_text())

    @property
    def code_spans(self):
        return re.findall(r"`([^`]+)`", self.prose)

    @property
    def links(self):
        """The file and the anchor of each link that stays in the project."""
        found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", self.prose)
        return [((self.path.parent / (file or self.path)).resolve(), anchor) for file, anchor in found]

    @property
    def api_names(self):
        return re.findall(r"^::: (.*)", self.prose, re.MULTILINE)

    @property
    def anchors(self):
        """As GitHub makes them from the headings, and mkdocstrings from the names."""
        headings = re.findall(r"^#+ (.*)", self.prose, re.MULTILINE)
        return [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ] + self.api_names


README, CONTRIBUTING, CHANGELOG = (
    Page((ROOT / f"{name}.md").resolve()) for name in ("README", "CONTRIBUTING", "CHANGELOG")
)
DOCS = [Page(path.resolve()) for path in sorted((ROOT / "docs").rglob("*.md"))]
PAGES = [README, CONTRIBUTING, *DOCS]
