"""Values that their form or their label gives away: secrets, addresses, dates and numbers.

The patterns read a text's visible copy. They are tried in order, and what one finds is blanked out
for the next. No repeat can backtrack far, so the time is linear in the text.
"""

import ipaddress
import re
from collections.abc import Callable, Iterator

from stdnum import iban, luhn

from dpjax.text.redaction.spans import Span, blanked, text_before
from dpjax.text.redaction.words import ROLES, SMALL_WORDS, in_dictionary, is_frequent

# Quantities, which are left alone.
_UNIT = (
    r"(?-i:%|°|/[µμmd]?[lL]\b|(?:[µμnmck]?(?:g|l|L|m|mol|Eq)|(?i:mg|mcg|ml|iu|mmhg|bpm|kcal|kwh|rpm)"
    r"|(?:milli|micro|kilo)?(?:gram|lit(?:er|re)|met(?:er|re))s|[kKMGT]i?B|EUR|USD|GBP|CHF|ms|ft"
    r"|lbs?|units|calories|miles|feet|acres|tons|tonnes|seconds|minutes|hours|bytes|euros?|dollars"
    r"|pounds|copies|cells|shares|steps|words|rows|per|[kMGh]?(?:Pa|Hz|Wh)|[kMGm][VW]|mAh|psi|kJ|Nm"
    r"|sq\.? ?(?:ft|m|km|mi)|square (?:feet|met\w+|miles|kilo\w+)|[VWJ](?![.&-]\s?[A-Z0-9]| [A-Z])"
    r")\b|[€£](?! ?\d))"
)
_UNIT_AFTER = re.compile(rf" ?{_UNIT}")
_MEASURE_BEFORE = re.compile(
    r"(?:[$£€¥₹]|\b(?:EUR|USD|GBP|CHF)|(?i:\b(?:platelets?|count|load|level|dose|total|amount|sum"
    r"|salary|rent|price|cost|fee|balance|population|weight|score"
    r"|amylase|creatinine|dimer|ferritin|lipase|troponin|(?-i:AL[PT]|AST|B12|BNP|CK|LDH))"
    r"(?: (?:is|was|were|of))?:?)) ?\Z"
)
_PLURAL_AFTER = re.compile(r" ([a-z]{2,}[^\Wsu]s|people|staff|men|women|children)\b")
_COUNT_BEFORE = re.compile(
    r"(?i)\b(?:ha[ds]|have|[a-z]{2,}ed|sold|sent|paid|made|bought|took|are|were|with|only|nearly"
    r"|almost|over|than|least|most|another|total of|up to) \Z"
)

# Passwords, keys and codes.
_PASSWORD = r"pass(?:word|wd|phrase|code)|\bpwd?"
_KEY = r"(?:api|access|secret|private|licen[cs]e|auth|account|recovery|product)[ _-]?(?:key|token)"
_USER = r"\b(?:user[ _]?(?:name|id)|uid|login|my (?:handle|insta(?:gram)?|twitter|discord|github))"
_VALUE = (
    r"""(?:"(?P<a>[^"\0]{1,200})"|'(?P<b>[^'\0]{1,200})'"""
    r"""|(?P<c>[^\s\0]{0,500}[^\s\0.,;:"')])(?=[.,;"')]*(?:[\s\0]|\Z)))"""
)
_LOGIN = r"""["']?(?P<a>\w[\w.\\-]{0,60}\w)(?![\w:])"""
# As in key: v, key = v, ("key", "v") and key="key" value="v".
_SET_TO = r"""(?:["']?\s?(?:=>|:=|[:=])\s?|["'], ?(?=["'][^"']{1,200}["']\))|["'] value=)"""
_SECRET = rf"(?:{_PASSWORD}|{_KEY}|(?<![a-z])(?:pass|psk|credentials?)|secret|token|_key)"
# The rest of a setting's name, as in PASSWORD_PROD, unless it says that the value is no secret.
_QUALIFIER = (
    r"(?:_(?!\w{0,30}(?:count|dir|expir|file|length|limit|path|policy|size|ttl|type|url))"
    r"\w{1,30})?"
)
_SAID_TO_BE = (
    r"(?: (?:for|to|of|on)(?: [^\s.,]{1,30}){1,4}?)?"
    r"(?:'s| is| was| (?:has been )?(?:changed|reset|set) to| to| will be)(?: now| still)?:? "
)
_WORDS_IN_A_ROW = (
    rf"(?P<a>(?:(?!(?:{'|'.join(sorted(SMALL_WORDS))})\b)[a-z]{{3,12}}\b ?){{3,24}})(?<! )"
)
_LOCK = r"(?i:\b(?:codes?|pin|otp|cv[vc]|combination|alarm|keypad|(?:pad|key ?)?lock|safe)\b)"
_STATES = {"wrong", "incorrect", "correct", "invalid", "valid", "weak", "strong", "too", "reset"}
_STATES |= {"set", "sent", "none", "null", "true", "false", "empty", "blank", "never", "unknown"}
_STATES |= {"required", "optional", "enabled", "disabled", "expired"}

# Addresses on the internet.
_HOST = r"(?:[^\W_][\w-]{0,62}\.){1,8}"
_DOMAINS = (
    "com|org|net|edu|gov|mil|int|info|biz|io|ai|app|dev|cloud|online|site|shop|xyz|tech|health|me"
    "|tv|co|ly|eu|uk|us|ca|au|nz|ie|de|fr|es|it|nl|be|ch|at|se|no|dk|fi|pl|pt|cz|hu|ro|gr|ru|ua|tr"
    "|in|cn|jp|kr|sg|hk|br|mx|ar|za|ng|ke|internal|local|corp|lan|intranet|example|test|invalid"
)
_PATH = r"""[/?#](?:[^\s<>"\0]{0,2000}[\w/=])?"""

# Dates.
MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_MONTH = rf"(?:{'|'.join(MONTHS)}|Sept|{'|'.join(month[:3] for month in MONTHS)})\b"
_DAY, _YEAR = r"(?:[12]\d|3[01]|0?[1-9])(?i:st|nd|rd|th)?", r"(?:1\d|20)\d\d"
_FIRST_DAYS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth")
SPELT_DAYS = (
    *_FIRST_DAYS,
    *("tenth", "eleventh", "twelfth", "thirteenth", "fourteenth", "fifteenth", "sixteenth"),
    *("seventeenth", "eighteenth", "nineteenth", "twentieth"),
    *(f"twenty-{day}" for day in _FIRST_DAYS),
    *("thirtieth", "thirty-first"),
)
_SPELT_DAY = rf"(?:{'|'.join(SPELT_DAYS).replace('-', '[ -]')})"
_ENDS = rf"\b(?![.,:/]\d| ?{_UNIT})"
_DATES = (
    rf"(?<![\d./])(?<!\d-)(?:{_YEAR}(?P<s>[-/.])\d\d?(?P=s)\d\d?"
    rf"|\d\d?(?P<t>[-/.])\d\d?(?P=t)(?:{_YEAR}|\d\d(?! (?:units|mg|IU)\b)))(?![-/.]?\d)",
    rf"(?<!\d)(?:{_YEAR}[年년] ?)?\d\d?[月월] ?\d\d?[日일]",
    rf"\b(?i:{_SPELT_DAY} (?:day )?of {_MONTH})(?:,? {_YEAR}{_ENDS})?",
    rf"\b(?i:{_DAY} )?(?i:{_MONTH})\.? '\d\d\b(?!')",
    rf"\b{_DAY} (?!ma[yr])(?i:{_MONTH}) \d\d{_ENDS}(?! [a-z]|[-/]\d| \d| [AP]M)",
    # Several days of one month.
    rf"(?<![\w:.,/-]){_DAY} ?- ?{_DAY} (?!ma[yr])(?i:{_MONTH})(?:,? {_YEAR}{_ENDS})?",
    rf"\b(?!ma[yr])(?i:{_MONTH})\.? {_DAY}-{_DAY}(?:,? {_YEAR})?{_ENDS}(?![-/]\d)",
    rf"\b(?i:{_DAY}[ /-]?(?:(?:day )?of )?{_MONTH}\.?,?[ /-]{_YEAR}{_ENDS}"
    rf"|{_DAY}[/-]{_MONTH}[/-]\d\d|{_MONTH}\.? (?:the )?{_DAY},? {_YEAR}{_ENDS})\b",
    # In lower case, may and march are verbs.
    rf"\b(?<![:.,]\d)(?<!\d[:.,]){_DAY} (?:(?:day )?of (?i:{_MONTH})|(?!ma[yr])(?i:{_MONTH}))",
    rf"\b(?i:{_MONTH}\.?,? (?:of )?{_YEAR}){_ENDS}",
    rf"\b(?!ma[yr])(?i:{_MONTH}\.? (?:the )?{_DAY}){_ENDS}",
    rf"(?i)\b(?:on|since|until|dated|due|seen|born|admitted|f/u) (?P<a>\d\d?/\d\d?){_ENDS}",
    rf"(?<![\d/])(?:0[1-9]|1[0-2])/{_YEAR}{_ENDS}",
    r"(?i)\b(?:exp|expiry|expires|valid thru)(?: date)?[.:]? (?P<a>\d\d/\d\d)\b",
)

# Postal addresses.
_NAME = r"[^\W\d_a-z][\w'.-]{0,30}"  # a word that does not start in lower-case ASCII
_ROAD = (
    r"(?:(?i:st|street|rd|road|ave|avenue|blvd|boulevard|ln|lane|drive|way|ct|court|pl|place|sq"
    r"|square|terrace|crescent|close|highway|hwy|parkway|pkwy|circle|row|trail|alley|gardens|grove"
    r"|mews|walk|quay|wharf|str|turnpike)\b|Dr\b(?!\.? (?!Apt|Suite|Unit)[A-Z]))"
)
_ROAD_FIRST = r"(?i:rue|avenue|boulevard|calle|avenida|rua|via|viale|piazza|plaza|chemin|ul\.)"
_ROAD_ENDING = (
    r"(?:stra(?:ss|ß)e|str\.|weg|platz|gasse|allee|straat|laan|gade|vej|gatan?|vägen|veien"
    r"|katu)"
)
_ADDRESSES = (
    rf"\b\d{{1,6}}(?:-\d{{1,4}}|\w)?,? (?:(?:{_NAME}|\d{{1,3}}(?:st|nd|rd|th)) ){{1,4}}{_ROAD}",
    r"\b\d{1,6}[a-z]? (?:(?!the |on |of |in |to )[a-z']{2,20} ){1,2}"
    r"(?:st|street|rd|road|ave|avenue|boulevard|lane|crescent|terrace)\b",
    rf"\b(?:\d{{1,5}},? )?{_ROAD_FIRST} (?:[a-z']{{1,5}} ){{0,2}}(?:{_NAME},? ){{1,4}}\d{{1,5}}\b",
    rf"\b\d{{1,5}},? {_ROAD_FIRST} (?:[a-z']{{1,5}} ){{0,2}}{_NAME}(?: {_NAME}){{0,3}}(?<!\.)",
    rf"\bat (?P<a>\d{{1,4}}[a-z]? (?:[a-z']{{3,20}} ){{1,2}}{_ROAD})",
    r"\b(?:\d{1,5},? )?(?:rue|calle|avenida|rua)(?: [^\W\d]{1,20}){1,4} \d{1,5}\b",
    rf"\b\w{{3,30}}{_ROAD_ENDING} \d{{1,5}}\w?\b",
    r"\b(?i:apt|apartment|suite|unit|flat|(?:p\.? ?o\.? |post)?box|psc)\.? ?#?\d{1,6}\w?\b",
)
_POSTCODES = (
    r"\b[A-Z]{1,2}\d[A-Z\d]? ?\d[ABD-HJLNP-UW-Z]{2}\b|\b[A-Z]\d[A-Z] \d[A-Z]\d\b",  # UK, Canada
    r"\b[a-z]{1,2}\d[a-z\d]? \d(?!st|nd|rd|th|hr)[abd-hjlnp-uw-z]{2}\b",
    r"\b(?:[ADF]PO )?(?!ID|NO)[A-Z]{2},? \d{5}(?:-\d{4})?\b(?![ -]?\d{3})",
    r"(?i)\b(?:zip|post(?:al)?)(?: ?code)?(?: is|:)? (?P<a>\d{3,6}(?:-\d{3,4})?)\b",
)

# Numbers.
_DIGITS = r"(?:\((?=\+?\d{1,5}\)))?\+?\d(?:(?:\.|[ /()-]{0,3})\d)"  # a repeat follows it
_EXTENSION = r"(?: ?(?:x|ext\.? ?)\d{1,6})?"
_LABEL = (
    r"(?i:\b(?:mrn|ssn|id|acct|account|ref|reference|passport|policy|licen[cs]e|serial|invoice"
    r"|badge|booking|confirmation|vat|reg|registration|plate|ext|extension|bleep|pager|no(?=[.:])"
    r"|number|ending(?: in| with)?)\b"
    r"(?: is| was)?[\s.:#=]{1,4}(?:is )?)"
)
_PHONE_BEFORE = re.compile(r"(?i)\b(?:tel|(?:tele)?phone|mobile|cell|fax|call|ring)\b[^\d\0]*\Z")
_STANDARD = re.compile(r"(?i)(?:sha|aes|rsa|iso|rfc|utf|http|icd|cve|ieee)[-\d]+")

Judge = Callable[[re.Match[str], str], str | None]  # a match and its value to a kind, or to None


def find_patterns(text: str) -> list[Span]:
    """Return the spans that the patterns find in a visible text, in order. None overlap."""
    found = list(_ibans(text))
    text = blanked(text, found)
    for pattern, judge in _PATTERNS:
        spans = list(_matches(text, pattern, judge))
        found += spans
        text = blanked(text, spans)
    return sorted(found)


def is_quantity(text: str, start: int, end: int) -> bool:
    """Return whether a number has a unit after it, or a currency or a measure before it."""
    return bool(_UNIT_AFTER.match(text, end) or _MEASURE_BEFORE.search(text_before(text, start)))


def _matches(text: str, pattern: re.Pattern[str], judge: Judge | str) -> Iterator[Span]:
    """Yield the values that a pattern finds. A group named a, b or c holds one, or else all."""
    for found in pattern.finditer(text):
        groups = found.groupdict()
        group = next((name for name in "abc" if groups.get(name)), 0)
        if kind := judge if isinstance(judge, str) else judge(found, found[group]):
            yield Span(*found.span(group), kind)


def _ibans(text: str) -> Iterator[Span]:
    """Yield the IBANs. A match may run on into the next words, so the checksum marks its end."""
    pattern, place = re.compile(r"(?i)\b[a-z]{2}\d\d(?:[\s-]?[a-z0-9]){11,30}"), 0
    while found := pattern.search(text, place):
        ends = (word.end() for word in re.finditer(r"\w+", found[0]))
        valid = (end for end in ends if iban.is_valid("".join(found[0][:end].split()), False))
        if size := max(valid, default=0):
            yield Span(found.start(), found.start() + size, "iban")
        place = found.start() + (size or 4)


def _unless_prose(kind: str) -> Judge:
    """Return a judge that takes any value but the words of "the password is too short"."""

    def judge(_: re.Match[str], value: str) -> str | None:
        is_verb = value.endswith(("ed", "ing", "ly")) and value.islower() and in_dictionary(value)
        return None if is_verb or value.lower() in SMALL_WORDS | _STATES else kind

    return judge


def _setting(_: re.Match[str], value: str) -> str | None:
    """Return "secret" for what a secret is set to, which may be any word but such as "none"."""
    return None if value.lower() in SMALL_WORDS | _STATES else "secret"


def _nickname(found: re.Match[str], value: str) -> str | None:
    """Return "username" for the <nick> before a message, and nothing for a tag of markup."""
    is_tag = found.string.find(f"</{value}>", found.end(), found.end() + 5000) >= 0
    return None if is_tag else _unless_word("username")(found, value)


def _unless_word(kind: str) -> Judge:
    """Return a judge that takes a value if it is no frequent word or short number."""

    def judge(_: re.Match[str], value: str) -> str | None:
        is_plain = re.fullmatch(r"[A-Za-z]?[a-z]+(?:['-][a-z]+)*[?!]?", value)
        is_word = is_plain and all(map(is_frequent, re.findall(r"[A-Za-z]{2,}", value)))
        is_term = value.lower() in ROLES or (value.endswith("tion") and in_dictionary(value))
        return None if is_word or is_term or len(value) < 4 else kind

    return judge


def _passphrase(_: re.Match[str], value: str) -> str | None:
    """Return "secret" for a row of words, and nothing for one such as "stored somewhere safe"."""
    return None if re.search(r"(?:ed|ing|ly|ble)\b", " ".join(value.split()[:2])) else "secret"


def _random_key(_: re.Match[str], value: str) -> str | None:
    """Return "secret" for a long run of letters and digits that no person would write."""
    for run in re.findall(r"[A-Za-z0-9]{12,}", value):
        changes = len(re.findall(r"[a-z](?=[A-Z\d])|\d(?=[A-Za-z])|[A-Z](?=\d)", run))
        if changes >= (4 if re.search(r"\d", run) else len(run) / 4 + 1):
            return "secret"
    return None


def _ip_address(_: re.Match[str], value: str) -> str | None:
    """Return "ip" for a valid address."""
    try:
        ipaddress.ip_address(value)
    except ValueError:
        return None
    return "ip"


def _access_code(found: re.Match[str], value: str) -> str | None:
    """Return "secret" for the code of a door or a card, and nothing for that of an error."""
    label = text_before(found.string, found.start())
    if re.search(r"(?i)(?:error|exit|exited with|status|return|response|http|icd\S*)[ _]\Z", label):
        return None
    return "secret" if len(value) > 2 and not _UNIT_AFTER.match(found.string, found.end()) else None


def _code(_: re.Match[str], value: str) -> str | None:
    """Return "id" for a code such as AB-123456, and nothing for 19th-century or 500mg/5mL."""
    if _STANDARD.fullmatch(value) or re.fullmatch(rf"(?:[\d-]*{_UNIT}[/-]?)+\w*", value):
        return None
    digits, capitals = sum(map(str.isdigit, value)), sum(map(str.isupper, value))
    if digits >= 4 and (capitals or re.search(r"[a-z][_-]?\d", value)):
        return None if re.fullmatch(rf"[A-Za-z][a-z]+-{_YEAR}s?", value) else "id"
    return "id" if digits >= 3 and capitals >= 2 else None


def _labelled_number(found: re.Match[str], value: str) -> str | None:
    """Return the kind of what follows a label such as "account"."""
    if sum(map(str.isdigit, value)) < 3 or re.fullmatch(r"\d+\.\d\d", value):
        return None
    if len(value) < 7 and re.match(rf",\d{{3}}\b| ?{_UNIT}", found.string[found.end() :][:20]):
        return None
    kind = _kind_of_number(found, value)
    is_phone = _PHONE_BEFORE.search(text_before(found.string, found.start("a")))
    return "id" if kind == "phone" and not is_phone and value[0] not in "+0(" else kind


def _bare_number(found: re.Match[str], value: str) -> str | None:
    """Return the kind of a run of digits, and nothing if it reads as amounts or measurements."""
    groups = re.findall(r"[\d.]+", value)
    is_short = len(groups) > 1 and len("".join(groups)) < 7 and value[0] not in "0+"
    are_decimals = "." in value and all(
        re.fullmatch(r"\d{1,4}|\d{1,7}\.\d\d?|\d{1,3}\.\d{3}|\d\d?\.\d+", each) for each in groups
    )
    is_round = re.fullmatch(r"[1-9]\d{2,3}00|[1-9]\d{0,2}(?: \d{3})? 000", value)
    are_ratios = re.fullmatch(r"(?:\(?\d{2,3}/\d{2,3} ?)+(?:\(?\d{1,3})?", value)
    are_years = re.fullmatch(rf"\(?(?:{_YEAR}[ /()-]{{1,3}})+(?:{_YEAR}|\d\d)", value)
    is_plain = re.fullmatch(
        r"\(?[1-9](?:\d{0,7}|\d{0,2}(?: \d{3}){1,2}|\d{0,4} ?- ?\d{1,5})", value
    )
    if is_short or are_decimals or is_round or are_ratios or are_years:
        return None
    if is_plain and is_quantity(found.string, *found.span()):
        return None
    return _kind_of_number(found, value)


def _kind_of_number(found: re.Match[str], value: str) -> str:
    """Return "card", "phone" or "id". A number that fails its checksum is hidden all the same."""
    digits = re.sub(r"\D", "", re.sub(r"(?:x|ext).*", "", value))
    if re.match(r"[A-Za-z]|\d{3}-\d\d-\d{4}\Z", value):
        return "id"
    if 12 <= len(digits) <= 19 and re.fullmatch(r"[\d -]+", value) and luhn.is_valid(digits):
        return "card"
    is_called = _PHONE_BEFORE.search(text_before(found.string, found.start()))
    return "phone" if 7 <= len(digits) <= 15 and (is_called or not value.isdigit()) else "id"


def _card(_: re.Match[str], value: str) -> str | None:
    """Return "card" for four groups of digits that pass the checksum."""
    return "card" if luhn.is_valid("".join(value.split())) else None


def _year(found: re.Match[str], value: str) -> str | None:
    """Return "year" for four digits that are no quantity, and no count as in "sold 1750 seats"."""
    text, (start, end) = found.string, found.span()
    plural = _PLURAL_AFTER.match(text, end)
    may_count = plural and plural[1] not in SMALL_WORDS and (value < "1900" or int(value) % 50 == 0)
    is_count = may_count and _COUNT_BEFORE.search(text_before(text, start))
    return None if is_count or is_quantity(text, start, end) else "year"


_FORMS: list[tuple[str, Judge | str]] = [
    (r"-----BEGIN [A-Z ]{3,40}-----\s?(?P<a>[\w+/=:,\s\\-]{16,9999}?)\s?(?:-----END|\Z)", "secret"),
    (r"""\b[A-Za-z][A-Za-z\d+]{1,20}://[^\s<>"\0]{0,2000}[\w/=]""", "url"),
    (rf"(?i:(?:pass|seed |recovery )phrase(?:{_SET_TO}|{_SAID_TO_BE})){_WORDS_IN_A_ROW}", "secret"),
    (rf"(?i:password(?:{_SET_TO}| is )){_WORDS_IN_A_ROW}(?=[.\n]|\Z)", _passphrase),
    (
        r"(?:\bmysql\w*|\bsshpass)(?: \S{1,60}){0,6}? -p ?(?P<a>[^\s-]\S{3,80})",
        _unless_word("secret"),
    ),
    (r"\bpass (?P<a>(?=\S{0,40}\d)[A-Za-z]\S{3,40}[^\s.,])", "secret"),
    (rf"(?i){_SECRET}{_QUALIFIER}{_SET_TO}{_VALUE}", _setting),
    (rf"(?i){_SECRET}>\s?(?P<a>[^<>\0]{{1,200}}?)\s?</", _setting),
    (rf"(?i)(?<!\S)--[a-z-]{{0,20}}{_SECRET} (?!-){_VALUE}", _unless_prose("secret")),
    (r"""\s(?:-u|--user) ["']?(?P<a>[\w.@-]{1,60}:[^\s"'\0]{1,200})""", "secret"),
    (rf"(?i)(?:{_PASSWORD}|{_KEY}){_SAID_TO_BE}{_VALUE}", _unless_prose("secret")),
    (r"\b\w[\w.+%&'-]{0,63}@[\w-]{1,63}(?:\.[\w-]{1,63}){0,8}", "email"),
    (r"(?i)\b[\w.]{1,40} ?[\[(]at[\])] ?[\w-]{1,40}(?:(?:\.| ?[\[(]dot[\])] ?)\w+){1,4}", "email"),
    (rf"(?i)(?:{_PASSWORD}|{_KEY}|\bbearer) {_VALUE}", _unless_word("secret")),
    (r"\bBasic (?P<a>[A-Za-z]\w*[A-Z\d][\w+/]{6,}=*)", "secret"),
    (r"\beyJ[\w-]{8,}\.[\w.-]+\w", "secret"),
    (r"\b(?:(?:[spr]k|gh[pousr]|hf)[_-]|xox[a-z]|glpat)[\w-]{12,}", "secret"),
    (r"\b(?:AKIA|ASIA)[A-Z\d]{12,}", "secret"),
    (rf"\b(?i:www)\.{_HOST}\w{{2,20}}(?:{_PATH})?", "url"),
    (rf"\b{_HOST}(?:{_DOMAINS}|{_DOMAINS.upper()})\b(?![(.]\w)(?::\d+)?(?:(?=/){_PATH})?", "url"),
    (rf"\b(?=[A-Za-z]){_HOST}[a-z]{{2,12}}(?=/\w){_PATH}", "url"),
    (r"(?i)\b(?:[\da-f]{2}[:-]){5}[\da-f]{2}\b|\b[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}\b", "id"),
    (r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)", _ip_address),
    (r"(?i)(?<![\w.:])(?:[\da-f]{0,4}:){2,7}[\da-f]{1,4}(?![\w:])", _ip_address),
    (r"(?<![\w+/-])[\w+/-]{12,}={0,2}", _random_key),
    (r"(?<!\S)(?=\S{0,40}\d)(?=\S{0,40}[A-Z])[A-Za-z\d]{3,40}[!#$&*]\w{0,40}(?<!\d\*)", "secret"),
    (rf"(?i)(?:{_USER}|\buser){_SET_TO}{_LOGIN}", _unless_word("username")),
    (rf"(?i)(?:{_USER}){_SAID_TO_BE}{_LOGIN}", _unless_prose("username")),
    (
        rf"(?:(?i:{_USER}|\buser)|(?:password|publickey) for|logged in as|\s-u) (?!\d+\b)"
        r"(?P<a>[a-z][\w.-]{1,40}\w)",
        _unless_word("username"),
    ),
    (r"(?<![\w.])@\w[\w.-]{1,30}\w|[/\\](?:home|Users)[/\\](?P<a>[\w.-]{1,40}\w)", "username"),
    (r"(?<!\S)<(?P<a>[^\W\d][\w.-]{2,30})> (?=\w)", _nickname),
    (
        rf"(?i)(?<![a-z])(?:host(?:name)?|server|session(?:_?id)?|ssid|wi-?fi){_SET_TO}(?!localhost)"
        r"""["']?(?P<a>(?=[a-z]{1,40}[\d_-])[\w-]{1,62}\w)(?![\w:])""",
        _unless_word("id"),
    ),
    (r"(?:[*•xX]{4}[ -]?|\bx)(?P<a>\d{4})\b(?![.,]\d)", "id"),  # the end of a card's number
    (r"(?i)\bsort code(?: is|:)? (?P<a>\d\d[ -]?\d\d[ -]?\d\d)\b", "id"),
    (r"-?\b\d\d?\.\d{4,}°?(?: ?[NS])?, ?-?\d{1,3}\.\d{4,}", "id"),  # a point on the map
    *((form, "date") for form in _DATES),
    (r"(?<!\d)(?<!\d )\d{4}(?:\s\d{4}){3}(?! ?\d{3})", _card),
    *((form, "postcode") for form in _POSTCODES),
    (
        rf"{_LOCK}(?:(?i:{_SAID_TO_BE})|[\s:=#]{{1,3}})"
        r"(?P<a>[A-Z#*-]{0,8}\d(?:[\w#*-]|(?<=\d) (?=\d{3}))*)",
        _access_code,
    ),
    (r"\b[A-Z]{2}(?: ?\d\d){3} ?[A-D]\b|\b[A-Z]{2}\d\d ?[A-Z]{3}\b", "id"),  # UK: insurance, cars
    (r"(?i)\b(?:plate|reg)(?: is| was|:)? (?P<a>[a-z]{1,3}\d{1,3} ?[a-z]{3})\b", "id"),
    (
        rf"{_LABEL}(?P<a>(?:[A-Z]{{1,4}}[ -]?)?{_DIGITS}*{_EXTENSION}(?:[/-]?\w){{0,40}})",
        _labelled_number,
    ),
    (rf"{_LABEL}(?P<a>(?=[A-Z]{{0,11}}\d)(?=\d{{0,11}}[A-Z])[A-Z\d]{{5,12}})\b(?![/-]\w)", "id"),
    (r"\b(?<!\d[.-])(?![\d-]+x\d)[A-Za-z\d](?:[_/-]?[A-Za-z\d]){5,80}", _code),
    (r"\b(?!covid|float)[a-z][a-z._]{3,30}[a-z]\d\d+\b", "username"),
    # Long numbers come before addresses, so that their last digits do not pass for a house's.
    (rf"(?<![\d$£€¥₹])(?<!\d[.:]){_DIGITS}{{8,}}{_EXTENSION}", _bare_number),
    *((form, "address") for form in _ADDRESSES),
    (rf"(?<![\d$£€¥₹])(?<!\d[.:]){_DIGITS}{{4,}}{_EXTENSION}", _bare_number),
    (r"(?<![\d$£€¥₹])(?<!\b\d\.)\d{9,}", _kind_of_number),
    (rf"(?<![\w.,]){_YEAR}(?![\d%]|[.,]\d|(?!s\b)[^\W\d])", _year),
    (r"\b(?i:(?:mon|tues|wednes|thurs|fri|satur|sun)day)\b", "weekday"),
    (rf"\b(?:{'|'.join(MONTHS)})\b(?<!May(?= (?:I|we|you|he|she|they|it|be|the|not)\b))", "date"),
]
_PATTERNS = [(re.compile(form), judge) for form, judge in _FORMS]
