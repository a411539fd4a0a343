"""Build the manual as a searchable site in site/, and fail on a broken link or anchor.

Usage: python -m docs.tools.site

Zensical reads one directory, so the pages in docs/, the Markdown files in the repository root and
the scripts in examples/ are first assembled in build/pages, with their links rewritten.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from docs.tools import reference

ROOT = Path(__file__).parents[2]
_PAGES_DIRECTORY = ROOT / "build/pages"  # docs_dir in zensical.toml
_EXTERNAL_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}


def render_pages() -> dict[str, str]:
    """Return the Markdown of every page of the site, by its file name in the site."""
    paths = [*(ROOT / name for name in _EXTERNAL_PAGES), *(ROOT / "docs").glob("*.md")]
    pages = {
        _EXTERNAL_PAGES.get(path.name, path.name): _convert_page(path.read_text(encoding="utf-8"))
        for path in paths
    }
    return pages | {"examples.md": _render_examples_page()}


def _render_examples_page() -> str:
    scripts = [
        f"## {path.name}\n\n```python\n{path.read_text(encoding='utf-8')}```\n"
        for path in sorted((ROOT / "examples").glob("*.py"))
    ]
    return "\n".join(["# Worked analyses\n", *scripts])


def _convert_page(markdown: str) -> str:
    """Return the Markdown of a page with site links and, on the API page, the full entries."""
    markdown = _annotate_output_widths(_restore_pipes(markdown))
    if reference.MARKER in markdown:
        markdown = reference.render_page(markdown, for_site=True)
    return re.sub(r"(?<=\]\()[^)\s]+(?=\))", lambda link: _to_site_link(link[0]), markdown)


def _to_site_link(target: str) -> str:
    """Convert a link `target` that is valid in the repository to its location in the site."""
    target = target.removeprefix("../").removeprefix("docs/")
    if target == "examples":
        return "examples.md"
    if target.startswith("examples/"):
        return f"examples.md#{Path(target).name.replace('.', '')}"
    name, separator, anchor = target.partition("#")
    return _EXTERNAL_PAGES.get(name, name) + separator + anchor


def _restore_pipes(markdown: str) -> str:
    """Unescape `|` in inline code. GitHub tables need the backslash, but the site displays it."""
    return re.sub(r"`[^`\n]+`", lambda code: code[0].replace(r"\|", "|"), markdown)


def _annotate_output_widths(markdown: str) -> str:
    """Give each block of printed output its width in characters, from which site.css sizes its font."""

    def annotate_block(block: re.Match[str]) -> str:
        column_count = max(map(len, block[0].splitlines()))
        return f'<div class="output" style="--columns: {column_count}" markdown>\n\n{block[0]}\n\n</div>'

    return re.sub(r"(?ms)^```(?:text|console)\n.*?^```", annotate_block, markdown)


def _write_pages_directory() -> None:
    shutil.rmtree(_PAGES_DIRECTORY, ignore_errors=True)
    shutil.copytree(ROOT / "docs/figures", _PAGES_DIRECTORY / "figures")
    shutil.copy(ROOT / "docs/tools/site.css", _PAGES_DIRECTORY)
    for name, markdown in render_pages().items():
        (_PAGES_DIRECTORY / name).write_text(markdown, encoding="utf-8")


if __name__ == "__main__":
    _write_pages_directory()
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    sys.exit(subprocess.call(command, cwd=ROOT))
