"""Every code block of the README and docs/ works, and what the pages point to exists."""

import itertools
import os
import re
import subprocess
import sys

import jax
import pytest

import jax_fmha
from bench.harness.plot import digest
from bench.harness.results import Result
from docs._site import headline
from tests.support.commands import check_command
from tests.support.pages import CHANGELOG, CONTRIBUTING, DOCS, PAGES, README, Page
from tests.support.paths import ROOT


def name_of(page):
    return "-".join(page.path.relative_to(ROOT.resolve()).with_suffix("").parts[-2:])


def pages_with(language=None):
    pages = [page for page in PAGES if not language or any(x.language == language for x in page.blocks)]
    return pytest.mark.parametrize("page", pages, ids=name_of)


@pages_with()
def test_each_block_is_of_a_kind_that_is_tested(page):
    languages = [None, *(block.language for block in page.blocks)]
    for (before, language), block in zip(itertools.pairwise(languages), page.blocks, strict=True):
        is_output = (before, language) == ("python", "text")
        assert is_output or language in ("python", "sh"), f"nothing tests the block at line {block.line}"
    assert not re.search(r"\n\n {4,}\S", page.prose), "code must be fenced, not indented"


@pages_with("python")
@pytest.mark.slow_except("README", "quick-start")
def test_python_blocks_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys, request):
    if jax.default_backend() != "cpu":
        # The pages are written for the four CPUs, and meshes and export ignore `jax.default_device`.
        command = [sys.executable, "-m", "pytest", request.node.nodeid]
        subprocess.run(command, cwd=ROOT, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True)
        return
    (tmp_path / "tests").symlink_to(
        ROOT / "tests"
    )  # As in a checkout, but what a page writes stays out of it.
    monkeypatch.chdir(tmp_path)
    names, printed = {"__name__": "__main__"}, ""
    for block in page.blocks:
        if block.language == "python":
            # Blank lines in front, so that an error names the page's own line.
            exec(compile("\n" * (block.line - 1) + block.text, page.path, "exec"), names)
            jax.block_until_ready([x for x in names.values() if isinstance(x, jax.Array)])
            printed = capsys.readouterr().out
        elif block.language == "text":
            assert printed == block.text


@pages_with("sh")
def test_shell_blocks_are_commands_that_exist(page):
    for block in page.blocks:
        if block.language == "sh":
            for line in block.text.replace("\\\n", " ").splitlines():
                check_command(line)


def test_commands_in_prose_exist():
    spans = {span for page in PAGES for span in page.code_spans}
    commands = [x for x in sorted(spans) if re.match(r"(make|pytest|pip install|python -m \S+) ", x)]
    assert commands
    for command in commands:
        check_command(command)


@pytest.mark.parametrize(
    "command",
    [
        "make nothing",
        'make generate ARGS="--format int3"',
        "make test ARGS=tests/test_nothing.py",
        "python -m bench nothing",
        "JAX_FMHA_NOTHING=1 make test",
        'pip install ".[cuda11]"',
        "echo done",
    ],
)
def test_wrong_command_is_caught(command):
    with pytest.raises((AssertionError, SystemExit, subprocess.CalledProcessError)):
        check_command(command)


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=name_of)
def test_links_and_named_files_exist(page):
    for file, anchor in page.links:
        assert file.exists()
        assert not anchor or anchor in Page(file).anchors, f"{file.name} has no heading {anchor}"
    for span in page.code_spans:
        if re.fullmatch(r"(bench|cpp|docs|examples|jax_fmha|tests|\.ci|\.github)/[\w/.-]*", span):
            assert (ROOT / span).exists()


def test_pages_that_comments_name_exist():
    folders = "bench", "cpp", "examples", "jax_fmha", "tests"
    sources = [
        x for folder in folders for x in (ROOT / folder).rglob("*") if x.suffix in (".py", ".h", ".cc")
    ]
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named
    assert not {name for name in named if not (ROOT / name).exists()}


def test_readme_leads_to_every_page():
    """The API's pages show only in the site, and `make docs` checks that its menu has every page."""
    starts = README, CONTRIBUTING, Page(ROOT / "docs/internals/architecture.md")
    linked = {file for page in starts for file, _ in page.links}
    assert not {page.path for page in DOCS if not page.api_names} - linked


def test_api_reference_has_every_public_name_once():
    public = {f"{module.__name__}.{name}" for module in (jax_fmha, jax_fmha.flax) for name in module.__all__}
    shown = [name for page in DOCS for name in page.api_names]
    assert sorted(shown) == sorted(public - {"jax_fmha.flax", "jax_fmha.__version__"})


def test_guide_can_be_read_in_twenty_minutes():
    guide = [page for page in DOCS if page.path.parent.name == "guide"]
    assert sum(len(page.path.read_text().split()) for page in guide) <= 20 * 200


def test_readmes_plot_shows_the_kept_result():
    is_current = digest(Result.load(headline.RESULT)).encode() in headline.PLOT.read_bytes()
    assert is_current, "run `python -m docs._site.headline`"


def test_guide_to_a_new_feature_lists_the_files_that_its_model_is_in():
    rows = re.findall(r"^\|.*", Page(ROOT / "docs/internals/adding-a-feature.md").prose, re.MULTILINE)
    listed = set(re.findall(r"`((?:cpp|jax_fmha)/.*?)`", "\n".join(rows)))
    sources = [*ROOT.glob("cpp/**/*.*"), *ROOT.glob("jax_fmha/**/*.py")]
    optional = {"_cli", "option_names.py"}  # A feature needs no flag, and no name from another library.
    using = [x for x in sources if "softcap" in x.read_text().lower() and optional.isdisjoint(x.parts)]
    assert listed == {str(path.relative_to(ROOT)) for path in using}
