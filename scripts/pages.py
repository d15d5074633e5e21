"""The parts of the manual's pages that scripts write. Where a page has several, each has a name."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def _part(name: str) -> re.Pattern[str]:
    opening = rf"<!-- written by \S+{f': {name}' if name else ''} -->\n"
    return re.compile(rf"({opening})(.*?)(<!-- end -->)", re.DOTALL)


def read_part(page: Path, name: str = "") -> str:
    return _part(name).findall(page.read_text("utf-8"))[0][1]


def write_part(page: Path, text: str, name: str = "") -> None:
    old = page.read_text("utf-8")
    page.write_text(_part(name).sub(lambda m: f"{m[1]}\n{text.strip()}\n\n{m[3]}", old), "utf-8")
