"""Plain-text forms of what a page shows by layout: superscripts, fractions and list numbers."""

import re

_SCRIPTS = {"sup": "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻", "sub": "₀₁₂₃₄₅₆₇₈₉₊₋₋"}
_ROMAN = {1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl"}
_ROMAN |= {10: "x", 9: "ix", 5: "v", 4: "iv", 1: "i"}


def script(kind: str, text: str) -> str:
    """Return a "sup" or "sub" script in a form that cannot run into the number before it."""
    if re.fullmatch(r"[0-9+−-]+", text):
        return text.translate(str.maketrans("0123456789+-−", _SCRIPTS[kind]))
    if re.fullmatch(r"(?s)\s*|\W.*|st|nd|rd|th|er|e", text):  # a note's mark, or an ordinal
        return text
    return f"{'^' if kind == 'sup' else '_'}({text})"


def fraction(parts: list[str]) -> str:
    """Return a numerator and a denominator on one line, so that ½ becomes (1/2) and never 12."""
    return "(" + "/".join(x if x.isalnum() else f"({x})" for x in parts) + ")"


def numeral(number: int, kind: str) -> str:
    """Return a list's number in the style of `kind`, which is one of 1, a, A, i and I."""
    if kind not in ("a", "A", "i", "I") or not 0 < number < 4000:
        return str(number)
    text = ""
    if kind in "aA":
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    else:
        for value, letters in _ROMAN.items():
            times, number = divmod(number, value)
            text += letters * times
    return text.upper() if kind.isupper() else text
