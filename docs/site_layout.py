"""MkDocs hooks that lay the site out like the repository, so that one link works in both.

The README becomes the home page. A source file or folder that a page links to gets a page of its
own, since a browser would download the file rather than show it.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
SECTIONS = {
    "Tutorial": ["docs/tutorial/*.md"],
    "Recipes": ["docs/recipes/*.md"],
    "Reference": ["docs/reference/*.md"],
    "Specification": ["spec/**/*.md"],
    "Project": ["CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md"],
}
IMAGES = {".png", ".svg"}
LANGUAGES = {".py": "python", ".cpp": "cpp", ".hpp": "cpp", ".h": "c", ".c": "c", ".jl": "julia"}
# Code is matched too, so that what looks like a link inside it is passed over.
LINK = re.compile(r"```.*?```|`[^`]*`|\]\((?P<path>[^)#:\s]+)", re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    sections = {title: _pages(patterns) for title, patterns in SECTIONS.items()}
    config.nav = [{"Home": "README.md"}, *({title: pages} for title, pages in sections.items())]
    pages = ["README.md", *(page for pages in sections.values() for page in pages)]
    linked = {
        target
        for page in pages
        for link in LINK.finditer(_text(ROOT / page))
        if (target := _target(page, link))
    }
    images = [_name(path) for path in linked if path.suffix in IMAGES]
    return Files(
        [
            *(file for file in files if file.src_dir != config.docs_dir),  # the theme's
            *(File(name, str(ROOT), config.site_dir, False) for name in pages + images),
            *(_source_page(path, config) for path in sorted(linked) if _is_source(path)),
        ]
    )


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def to_source_page(link: re.Match[str]) -> str:
        target = _target(page.file.src_uri, link)
        return f"{link[0].rstrip('/')}.md" if target and _is_source(target) else link[0]

    return LINK.sub(to_source_page, markdown)


def _pages(patterns: list[str]) -> list[str]:
    """They come in the order in which the README's table of contents lists them."""
    contents = _text(ROOT / "README.md").rpartition("## Manual")[2]
    names = [_name(path) for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    return sorted(names, key=lambda name: len(contents.partition(f"({name})")[0]))


def _target(page: str, link: re.Match[str]) -> Path | None:
    """None for code, and for a broken link, which MkDocs then reports."""
    path = link["path"] and (ROOT / page).parent / link["path"]
    return path.resolve() if path and path.exists() else None


def _is_source(path: Path) -> bool:
    return path.suffix not in {".md", *IMAGES}


def _source_page(path: Path, config: MkDocsConfig) -> File:
    parts = ["---\nsearch: {exclude: true}\n---", f"# `{_name(path)}`"]
    if path.is_file():
        parts.append(_listing(path))
    for file in sorted(path.rglob("*")):
        is_shown = file.suffix in LANGUAGES or file.name in ("CMakeLists.txt", "Project.toml")
        if is_shown and "build" not in file.relative_to(path).parts:
            parts += [f"## `{_name(file)}`", _listing(file)]
    page = File(
        f"{_name(path)}.md", None, config.site_dir, False, inclusion=InclusionLevel.NOT_IN_NAV
    )
    page.content_string = "\n\n".join(parts)
    return page


def _listing(file: Path) -> str:
    return f"````{LANGUAGES.get(file.suffix, 'text')}\n{_text(file)}````"


def _name(path: Path) -> str:
    return path.relative_to(ROOT).as_posix()


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")
