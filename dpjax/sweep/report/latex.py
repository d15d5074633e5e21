"""Tables as booktabs LaTeX. They need that package alone, and users' text stays text."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

import pandas as pd

from dpjax.sweep.report.style import SYMBOL
from dpjax.sweep.report.tables import show

_LETTERS = {"column": 46, "page": 102}  # digits that fit across, at 10 points
_GAP = 2.5  # between columns, in digits
_MOST_ROWS = 48  # on a page
_NUMBER = r"-?(?:\d+\.?\d*(?:e[-+]?\d+)?|inf)"
_FORMULA = re.compile(rf"\(?{_NUMBER}(?: ± {_NUMBER}\)?(?:e-?\d+)?| \[{_NUMBER}, {_NUMBER}\])?")
_GREEK = "alpha beta gamma delta zeta eta theta iota kappa mu nu xi pi rho sigma tau phi chi psi"
_ESCAPES = {c: f"\\{c}" for c in "&%#_{}"} | {c: f"{{{c}}}" for c in "[]*-'"}
_ESCAPES |= {
    unicodedata.lookup(f"greek small letter {name}"): f"$\\{name}$" for name in _GREEK.split()
}
_ESCAPES |= {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "ε": r"$\varepsilon$",
    "λ": r"$\lambda$",
    "Δ": r"$\Delta$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "±": r"$\pm$",
    "−": "$-$",
    "†": r"$^\dagger$",  # these three would come from a font that TeX may only have as Type 3
    "$": r"$\$$",
    "°": r"$^\circ$",
    "×": r"$\times$",
}
_SAFE = "ßøØæÆœŒłŁµ€£…–—"  # pdfLaTeX sets these as they are, and letters with these accents
_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327"


def to_latex(
    frame: pd.DataFrame, keys: int = 1, width: str | None = None, title: str = "", note: str = ""
) -> list[str]:
    """Return a `tabular` for each page that the table needs.

    The first `keys` columns name the rows. The others go on in a block below if they do not fit.
    """
    cells = [
        list(map(str, frame.columns)),
        *(list(map(show, r)) for r in frame.astype(object).values),
    ]
    fits = sum(_sizes(cells)) <= _LETTERS["column"]
    width = width or ("column" if fits else "page")
    if len(cells) == 2 and sum(_sizes(cells)) > _LETTERS[width]:  # one row, so set it downwards
        cells, keys = [list(column) for column in zip(*cells, strict=True)], 1
    if sum(_sizes(cells)) > _LETTERS[width]:
        cells = [[_wrapped(text, _LETTERS[width] // 3) for text in row] for row in cells]
    if sum((sizes := _sizes(cells))[:keys]) + max(sizes[keys:], default=0) > _LETTERS[width]:
        sizes = _sizes(cells := [[_wrapped(text, 8) for text in row] for row in cells])
    blocks = list(_blocks(sizes, keys, _LETTERS[width]))
    tallest = 1 + max(text.count("\n") for row in cells for text in row)
    step = max(_MOST_ROWS // (len(blocks) * tallest) - 1, 1)
    setting = "table*" if width == "page" else "table"
    head = f"% For \\begin{{{setting}}}, at a {width}'s width. It needs \\usepackage{{booktabs}}.\n"
    return [
        head + _tabular([cells[0], *cells[first : first + step]], keys, blocks, title, note)
        for first in range(1, max(len(cells), 2), step)
    ]


def _sizes(cells: list[list[str]]) -> list[float]:
    columns = zip(*cells, strict=True)
    return [max(_size(line) for c in column for line in c.split("\n")) + _GAP for column in columns]


def _wrapped(text: str, letters: int) -> str:
    return (
        text
        if _FORMULA.fullmatch(text)
        else textwrap.fill(text, letters, break_long_words=len(text) > 2 * letters)
    )


def _blocks(sizes: Sequence[float], keys: int, room: float) -> Iterator[range]:
    values = sizes[keys:]
    if sum(sizes) <= room or not values:
        yield range(keys, len(sizes))
        return
    fit = max(int((room - sum(sizes[:keys])) // max(values)), 1)
    each = -(-len(values) // -(-len(values) // fit))  # blocks of about one length
    yield from (range(at, min(at + each, len(sizes))) for at in range(keys, len(sizes), each))


def _tabular(cells: list[list[str]], keys: int, blocks: list[range], title: str, note: str) -> str:
    size = len(blocks[0])
    lines = [f"\\begin{{tabular}}{{@{{}}{'l' * keys}{'r' * size}@{{}}}}", r"\toprule"]
    if title:
        lines += ["& " * keys + f"\\multicolumn{{{size}}}{{c}}{{{escape(title)}}} \\\\"]
        lines += [f"\\cmidrule(l){{{keys + 1}-{keys + size}}}"]
    for number, block in enumerate(blocks):
        pad = [""] * (size - len(block))
        rows = [[*row[:keys], *(row[i] for i in block), *pad] for row in cells]
        header, *body = (" & ".join(map(_cell, row)) + r" \\" for row in rows)
        if number:
            lines.append(r"\midrule")
        lines += [header, r"\midrule", *body]
    lines.append(r"\bottomrule")
    if note:
        lines.append(
            f"\\multicolumn{{{keys + size}}}{{@{{}}l}}{{\\footnotesize {escape(note)}}} \\\\"
        )
    return "\n".join([*lines, r"\end{tabular}", ""])


def _size(text: str) -> float:
    """Estimate a text's width in digits. A power of ten is wider than the e that stands for it."""
    if _FORMULA.fullmatch(text):
        return len(text) + 3 * text.count("e") - 0.5 * text.count(".")
    return sum(1.45 if c.isupper() or c in "mw=" else 1 if c.isascii() else 1.3 for c in text)


def _cell(text: str) -> str:
    if text == "-":
        return "--"
    if "\n" in text:
        lines = r"\\".join(map(escape, text.split("\n")))
        return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{lines}\end{{tabular}}"
    if not _FORMULA.fullmatch(text):
        return re.sub(SYMBOL, r"$\1$", escape(text))
    text = re.sub(r"e([-+]?\d+)", lambda power: rf"{{\times}}10^{{{int(power[1])}}}", text)
    return "$" + text.replace("±", r"\pm").replace("inf", r"\infty").replace(" [", r"\ [") + "$"


def escape(text: str) -> str:
    """Escape text for LaTeX. A character that pdfLaTeX cannot set becomes its code point."""

    def one(character: str) -> str:
        base, *marks = list(unicodedata.normalize("NFD", character))
        if character in _ESCAPES:
            return _ESCAPES[character]
        if character in _SAFE or (
            " " <= base <= "~" and len(marks) < 2 and {*marks} <= {*_ACCENTS}
        ):
            return character if ord(character) < 0x180 or not marks else base
        return f"{{[}}U+{ord(character):04X}{{]}}"

    return "".join(map(one, " ".join(unicodedata.normalize("NFC", text).split())))
