"""Values that their form gives away: addresses of all sorts, dates, and numbers that identify."""

import ipaddress
import re
from collections.abc import Iterator

from dpjax.text.redaction.spans import Span

# Every repeat has a bound, so that the time stays linear in the text.
_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:t|tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)\b\.?"
)
_DAY, _YEAR = r"\d{1,2}(?:st|nd|rd|th)?\b", r"(?:1\d|20)\d\d\b"
_TIME = r"(?:[ T]\d\d:\d\d(?::\d\d)?Z?)?"
_NAME = r"[^\W\d_a-z][\w'’.-]{0,30}"  # a word that does not start in lower-case ASCII
_ROAD = (
    r"(?i:st|street|rd|road|ave|avenue|blvd|boulevard|ln|lane|dr|drive|way|ct|court|pl|place|sq"
    r"|square|terrace|crescent|close|highway|hwy|parkway|pkwy|circle|row|trail|alley)\b"
)
_ROAD_FIRST = r"(?i:rue|avenue|boulevard|calle|avenida|rua|via|viale|piazza|plaza|chemin|ul\.)"
_ROAD_ENDING = (
    r"(?:stra(?:ss|ß)e|str\.|weg|platz|gasse|allee|straat|laan|gade|vej|gatan?|vägen|veien|katu)"
)
_UNIT = r"(?i:apt|apartment|suite|unit|flat|(?:p\.? ?o\.? |post)?box|psc)\.? ?#?\d{1,6}\w?"
_DATES = (
    rf"\b(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{{4}}|\d\d)){_TIME}(?![-/.]?\d)",
    rf"\b(?i:{_DAY}[ -](?:of )?{_MONTH},?[ -]{_YEAR}|{_MONTH} {_DAY},? {_YEAR})",
    rf"\b(?:{_DAY} (?:of )?{_MONTH}(?<!\.)|{_MONTH},? (?:{_YEAR}|{_DAY}))",
)
_ADDRESSES = (
    rf"\b\d{{1,6}}\w?,? (?:(?:{_NAME}|\d{{1,3}}(?:st|nd|rd|th)) ){{1,4}}{_ROAD}",
    r"\b\d{1,6} (?:[a-z]{2,20} ){1,2}(?:st|street|rd|road|ave|avenue|boulevard|lane)\b",
    rf"\b(?:\d{{1,5}},? )?{_ROAD_FIRST} (?:[a-z']{{1,5}} ){{0,2}}(?:{_NAME},? ){{1,4}}\d{{1,5}}\b",
    rf"\b\d{{1,5}},? {_ROAD_FIRST} (?:[a-z']{{1,5}} ){{0,2}}{_NAME}(?: {_NAME}){{0,3}}",
    rf"\b\w{{2,30}}{_ROAD_ENDING} \d{{1,5}}\w?\b|\b{_UNIT}\b",
    r"\b[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}\b|\b[A-Z]\d[A-Z] \d[A-Z]\d\b",  # British, Canadian
    r"\b[A-Z]{2},? \d{5}(?:-\d{4})?\b",
)
_FORMS = {
    "email": r"[\w.+%'-]{0,63}[\w+-]@[\w-]{1,63}(?:\.[\w-]{1,63}){0,8}",
    "url": r"\b(?i:https?://|ftp://|www\.)[^\s<>\"]{0,2000}[\w/]",
    "name": r"(?<![\w.])@\w{3,30}",
    "date": "|".join(_DATES),
    "weekday": r"\b(?i:(?:mon|tues|wednes|thurs|fri|satur|sun)day)\b",
    "year": rf"(?<![\w$£€.,]){_YEAR}(?![.,]\d|%)",
    "address": "|".join(_ADDRESSES),
}
_COMPILED = {kind: re.compile(form) for kind, form in _FORMS.items()}
_DIGITS = re.compile(
    r"(?<![\d$£€])(?<!\d\.)[+(]{0,2}\d(?:(?:\.|[ \u00a0/()‐-―-]{0,3})\d){4,40}"
    r"(?: ?(?:x|ext\.? ?)\d{1,6})?"
)
_LONG = re.compile(r"(?<![\d$£€])\d{7,}")  # wherever it stands
_NAMED = re.compile(
    r"(?i)\b(?:pin|cv[vc]|mrn|ssn|id|acct|account|ref|tel|phone|zip|passport|policy|no|number)\b"
    r"[ .:#=]{1,4}(?:is )?(\d[\d.-]{1,30}\d)"
)
_CODE = re.compile(r"\b[A-Za-z0-9](?:[-_/]?[A-Za-z0-9]){5,80}")
_IBAN = re.compile(r"(?i)\b[a-z]{2}\d\d(?:[\s-]{0,2}[a-z0-9]){11,30}")
_IP = re.compile(
    r"(?i)(?<![\w.:])(?:\d{1,3}(?:\.\d{1,3}){3}|(?:[\da-f]{0,4}:){2,7}[\da-f]{1,4})(?![\w:])"
)
_QUANTITY = re.compile(r"\d{1,4}\.\d+|\d{1,5}\.\d\d?|\d+00|(?:1\d|20)\d\d ?\W ?(?:1\d|20)?\d\d")


def find_patterns(text: str) -> Iterator[Span]:
    for kind, pattern in _COMPILED.items():
        yield from (Span(*found.span(), kind) for found in pattern.finditer(text))
    for found in _DIGITS.finditer(text):
        if not _QUANTITY.fullmatch(found[0]):
            yield Span(*found.span(), _kind_of_number(found[0]))
    yield from (Span(*found.span(), _kind_of_number(found[0])) for found in _LONG.finditer(text))
    yield from (Span(*found.span(1), "id") for found in _NAMED.finditer(text))
    for found in _CODE.finditer(text):  # such as AB-123456, and not 19th-century
        if sum(map(str.isdigit, found[0])) >= 4 and re.search(r"[A-Z]|[a-z]\d", found[0]):
            yield Span(*found.span(), "id")
    for found in _IP.finditer(text):
        try:
            ipaddress.ip_address(found[0])
        except ValueError:
            continue
        yield Span(*found.span(), "ip")
    yield from _ibans(text)


def _kind_of_number(number: str) -> str:
    """A number that fails its checksum is hidden all the same, as an id."""
    import phonenumbers  # slow to import
    from stdnum import luhn
    from stdnum.us import ssn

    digits = re.sub(r"\D", "", number)
    if 12 <= len(digits) <= 19 and re.fullmatch(r"[\d -]+", number) and luhn.is_valid(digits):
        return "card"
    if number.isdigit() or (ssn.is_valid(number) and "-" in number):
        return "id"
    possible = (phonenumbers.is_possible_number_string(number, at) for at in ("US", "GB", "FR"))
    return "phone" if any(possible) else "id"


def _ibans(text: str) -> Iterator[Span]:
    """The match may run on into the next words, so its checksum says where it ends."""
    from stdnum import iban

    at = 0
    while found := _IBAN.search(text, at):
        ends = (word.end() for word in re.finditer(r"\w+", found[0]))
        size = max(
            (end for end in ends if iban.is_valid("".join(found[0][:end].split()), False)),
            default=0,
        )
        if size:
            yield Span(found.start(), found.start() + size, "iban")
        at = found.start() + (size or 4)
