"""A MkDocs hook that makes pages of files outside docs/, so that one link works in a clone and on the site."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = [path.relative_to(ROOT) for path in sorted(ROOT.glob("examples/[a-z]*.py"))]
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "LICENSE": "license.md"} | {
    path.as_posix(): path.with_suffix(".md").as_posix() for path in EXAMPLES
}
SOURCES = {page: source for source, page in PAGES.items()}
_LOCAL_LINK = re.compile(r"(?<=\]\()(?!\w+:|#)[^)#\s]+")


def on_files(files, config):
    for source, page in PAGES.items():
        text = (ROOT / source).read_text(encoding="utf-8")
        if not source.endswith(".md"):
            text = f"# `{source}`\n\n```{'python' if source.endswith('.py') else 'text'}\n{text}```\n"
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, page, **_):
    here = page.file.src_uri
    folder = posixpath.dirname(SOURCES.get(here, f"docs/{here}"))

    def on_site(link):
        target = posixpath.normpath(posixpath.join(folder, link[0]))
        if target not in PAGES and not target.startswith("docs/"):
            return link[0]  # MkDocs reports it.
        return posixpath.relpath(PAGES.get(target, target.removeprefix("docs/")), posixpath.dirname(here) or ".")

    return _LOCAL_LINK.sub(on_site, markdown)
