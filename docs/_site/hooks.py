"""MkDocs hooks that put the repository's top-level pages into the site."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}


def _link_in_site(link: re.Match[str]) -> str:
    return f"]({PAGES.get(link[1], link[1].removeprefix('docs/'))}"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, name in PAGES.items():
        text = re.sub(r"\]\(([^)#]+)", _link_in_site, (ROOT / source).read_text())
        files.append(File.generated(config, name, content=text))
    return files
