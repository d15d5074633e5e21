"""Made-up values for the real ones, and the way back from an answer.

A draw never looks at the text outside the spans: the guarantee of the noise there rests on that.
Names and dates are replaced part by part, so that "Lee, Ann" and "Ms Lee" stay one person.
"""

import itertools
import logging
import random
import re
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dpjax.text.redaction.patterns import MONTHS, SPELT_DAYS, find_patterns
from dpjax.text.redaction.spans import NAMES, WORD, Words, occurrences, spliced, words_of
from dpjax.text.redaction.visible import visible
from dpjax.text.redaction.words import GENERIC, in_dictionary

log = logging.getLogger("dpjax")

_STARTS = """Al Ash Bar Bel Bran Cal Car Cor Dal Dar Del El Fal Fen Gar Glen Hal Har Jar Kel Ken Lan
Lor Mal Mar Mel Nor Or Pel Ral Ren Ros Sal Sel Tal Tor Val Ver Wel Wil"""
_MIDDLES = "a ba da de di en er i in ing ka la le li ma mi na ne o ra re ri sa ta ti va ve vi"
_ENDS = {
    "first": "a an as el en ia ik in is on us",
    "person": "by ford ley low man mont rick sen son ton wick well",
    "place": "borough bury dale field gate ham haven land mouth port stead ville",
    "organisation": "co corp ex ix tech tron",
    "name": "an ex ia ion is or um",
}
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_NAME_PART = re.compile(rf"{WORD.pattern}(?:'(?![sS]\b)[^\W_]+|(?<=[^\W\d_])-[a-z]+\b)*")


class Date(NamedTuple):
    """The parts of a date, each of which may be empty. The month is its English name."""

    day: str
    month: str
    year: str

    def __str__(self) -> str:
        day = f"{self.day}," if self.day and self.year else self.day
        return " ".join(filter(None, [self.month, day, self.year]))


def parse_date(value: str) -> Date | None:
    """Return a date's parts, or None if they are in doubt, as in 1/2/2024."""
    first, _, rest = re.sub(r"(?<=ty) ", "-", value.lower()).partition(" ")
    if first in SPELT_DAYS:
        value = f"{SPELT_DAYS.index(first) + 1} {rest.removeprefix('day ')}"
    if "'" in value:  # Jan '24 has a year of some century, and no day
        return None
    spelt = re.findall(r"[A-Za-z]{3,}", value)
    named = [month for word in spelt for month in MONTHS if month.startswith(word.title())]
    numbers = re.findall(r"\d+", value)
    years = [number for number in numbers if len(number) == 4]
    short = [int(number) for number in numbers if len(number) < 3]
    if len(years) > 1 or len(named) > 1 or len(years) + len(short) < len(numbers):
        return None
    year = "".join(years)
    if not named and len(short) == 2:
        day, month = short[::-1] if numbers[0] == year or short[1] > 12 else short
        if not 1 <= month <= 12 or (numbers[0] != year and day != month and max(short) <= 12):
            return None
        named, short = [MONTHS[month - 1]], [day]
    if len(short) > len(named) or not (named or year) or max(short, default=0) > 31:
        return None
    return Date(str(short[0]) if short else "", "".join(named), year)


class StandIns:
    """The stand-ins of one document and its question.

    Args:
        rng: What they are drawn from.
        values: All that is hidden, as visible text with its kind. No made-up word repeats it.
    """

    def __init__(self, rng: random.Random, values: Sequence[tuple[str, str]]) -> None:
        self._rng = rng
        self._real = {word for value, _ in values for word in words_of(value)}
        self._endings: dict[str, str] = {}  # of the words of people's names
        self._first_names: dict[tuple[str, str], str] = {}  # by initial and surname
        for person in (_NAME_PART.findall(value) for value, kind in values if kind == "person"):
            for word in person[::-1]:
                surname = person[-1].casefold()
                is_first = word.casefold() != surname and len(word) > 1
                self._endings.setdefault(word.casefold(), "first" if is_first else "person")
                if is_first:
                    self._first_names[word[0].upper(), surname] = word
        self._made: dict[tuple[str, str], str] = {}  # by a value's sort and its identity
        self._taken: set[tuple[str, str]] = set()
        self._by_words: dict[Words, str] = {}  # from a stand-in, or a part of one, to what it hides
        self._by_date: dict[Date, str] = {}

    def of(self, value: str, kind: str) -> str:
        """Return the stand-in of a value, which is visible text."""
        if kind in NAMES and _NAME_PART.search(value):
            return self._name(value, kind)
        if kind in ("date", "year") and (date := parse_date(value)):
            return self._date(value, date)
        if kind == "weekday" and value.title() in _WEEKDAYS:
            made = self._one_of("weekday", value.title(), _WEEKDAYS)
        else:
            made = self._draw("value", _identity(value, kind), lambda _: self._invent(kind))
        own = words_of(made)
        # A reader may drop the separators, the house number or https://, or quote one word.
        invented = [(word,) for word in own if ("word", word) in self._taken]
        for form in (own, ("".join(own),), *invented, *([own[1:]] if invented else [])):
            self._by_words.setdefault(form, value)
        return made

    def turned_back(self, answer: str, plain: str) -> str:
        """Return an answer with real values. `plain` is the text that was sent as it is."""
        copy = visible(answer)
        found = [
            (span, self._by_words[words_of(copy.text[span.start : span.end])])
            for span in occurrences(copy.text, dict.fromkeys(self._by_words, "id"))
        ]
        for span in find_patterns(copy.text):
            date = span.kind in ("date", "year") and parse_date(copy.text[span.start : span.end])
            if date and date in self._by_date:
                found.append((span, self._by_date[date]))
        spans, values, done = [], [], 0
        for span, value in sorted(found, key=lambda each: (each[0].start, -each[0].end)):
            made = copy.text[span.start : span.end]
            if span.start < done:
                continue
            is_dated = re.search(r"(?i)\b(?:in|since|until|year) \Z", copy.text[: span.start][-9:])
            if re.search(rf"(?<!\w){re.escape(made)}(?!\w)", plain) and not is_dated:
                log.warning("the text has %s, which is also the stand-in for %s", made, value)
                continue
            spans.append(copy.in_original(span))
            values.append(value)
            done = span.end
        return spliced(answer, spans, values)

    def _name(self, value: str, kind: str) -> str:
        """Return a name with a made-up word for each of its own, but for such as "Bank of"."""
        parts = list(_NAME_PART.finditer(value))
        long = [part[0] for part in parts if len(part[0]) > 1]
        kept = set() if kind == "person" or GENERIC.issuperset(words_of(value)) else GENERIC | {"s"}
        made, done, has_initial = "", parts[0].start(), False
        for part in parts:
            word, gap = part[0], value[done : part.start()]
            if word.lower() in kept and (word != "s" or gap == "'"):
                new = word
            elif kind == "person" and long and len(word) == 1 and word.isupper():
                new, has_initial = self._initial(word, long[-1]), True
            else:
                new = self._word(word, self._endings.get(word.casefold(), kind))
            made += (gap if re.fullmatch(r"[ ,.&'-]{0,3}", gap) else " ") + new
            done = part.end()
        if has_initial:
            self._by_words.setdefault(words_of(made), value)
        return made

    def _word(self, word: str, ending: str) -> str:
        """Return the stand-in of one word of a name."""
        made = self._draw("name", "".join(words_of(word)), lambda _: self._new_word(ending))
        if not self._by_words.get(words_of(made), "").istitle():  # the best spelling goes back
            self._by_words[words_of(made)] = word
        return made

    def _initial(self, letter: str, surname: str) -> str:
        """Return an initial's stand-in, which fits the first name's if the text has that."""
        first = self._first_names.get((letter, surname.casefold()))

        def invent(tries: int) -> str:
            if first and not tries:
                return self._word(first, "first")[0]
            others = string.ascii_uppercase.replace(letter, "")
            return "".join(self._rng.choices(others, k=1 + tries // 100))

        return self._draw(f"initial of {surname.casefold()}", letter, invent)

    def _date(self, value: str, date: Date) -> str:
        """Return a date with a stand-in for each part, and note the way back from each."""
        month = date.month and self._one_of("month", date.month, MONTHS)
        days = [str(day) for day in range(1, 32)]
        day = date.day and self._one_of(f"day of {month}", date.day, days, usual=28)
        year = date.year and self._draw("year", date.year, self._new_year)
        made = Date(day, month, year)
        self._by_date.setdefault(made, value)
        for dropped in (["year"], ["day"], ["day", "year"], ["day", "month"]):
            blanks = dict.fromkeys(dropped, "")
            self._by_date.setdefault(made._replace(**blanks), str(date._replace(**blanks)))
        if year and int(year) > 2099:  # the patterns do not take it for a year
            self._by_words.setdefault((year,), date.year)
            self._by_words.setdefault(words_of(str(made)), value)
        return str(made)

    def _draw(self, sort: str, identity: str, invent: Callable[[int], str]) -> str:
        """Return a value's stand-in. A new one is drawn until no other of its sort has it."""
        if (sort, identity) not in self._made:
            draws = map(invent, itertools.count())
            made = next(made for made in draws if (sort, made) not in self._taken)
            self._taken.add((sort, made))
            self._made[sort, identity] = made
        return self._made[sort, identity]

    def _one_of(self, sort: str, real: str, choices: Sequence[str], usual: int = 12) -> str:
        """Return a stand-in from a short list: another than the real one, while one is free."""
        others = [choice for choice in choices[:usual] if choice != real]
        return self._draw(
            sort, real, lambda tries: self._rng.choice(others if tries < 200 else choices)
        )

    def _new_year(self, tries: int) -> str:
        """Draw a year that is not round, as amounts often are, and that no hidden value has."""
        for wider in itertools.count(tries):
            year = self._rng.randrange(1500, 2100 + 500 * (wider // 50))
            if year % 5 and str(year) not in self._real:
                break
        return str(year)

    def _new_word(self, ending: str) -> str:
        """Draw a word that English, the hidden values and the other stand-ins do not have."""
        for tries in itertools.count():
            syllables = [_STARTS, *[_MIDDLES] * (1 + tries // 8), _ENDS[ending]]
            word = "".join(self._rng.choice(each.split()) for each in syllables).lower()
            if not (("word", word) in self._taken or word in self._real or in_dictionary(word)):
                break
        self._taken.add(("word", word))
        return word.title()

    def _invent(self, kind: str) -> str:
        """Draw a whole value of a kind. Its form says nothing of the real one's."""
        rng, word = self._rng, self._new_word

        def digits(size: int) -> str:
            return str(rng.randrange(10 ** (size - 1), 10**size))

        def letters(size: int) -> str:
            return "".join(rng.choices("BDFGHJLNPRSTWXZ", k=size))

        forms = {
            "address": lambda: f"{digits(3)} {word('person')} {rng.choice(['Street', 'Road'])}",
            "postcode": lambda: f"Q{letters(1)}{digits(2)} {digits(1)}{letters(2)}",
            "email": lambda: f"{word('first')}.{word('person')}@example.com".lower(),
            "url": lambda: f"https://{word('organisation')}.example.org".lower(),
            "ip": lambda: "10.{}.{}.{}".format(*rng.randbytes(3)),
            "username": lambda: word("first").lower() + digits(2),
            "phone": lambda: f"{digits(3)}-555-{digits(4)}",
            "card": lambda: f"9{digits(3)} {digits(4)} {digits(4)} {digits(4)}",
            "iban": lambda: f"XA{digits(20)}",
            "secret": lambda: f"{letters(2)}{digits(3)}{letters(2).lower()}{digits(2)}",
            "date": lambda: (
                f"{rng.randint(1, 12)}/{rng.randint(1, 12)}/{rng.randrange(1500, 2900)}"
            ),
        }
        return forms.get(kind, lambda: digits(9))()


def _identity(value: str, kind: str) -> str:
    """Return what the spellings of one value share. Separators count only in a short number."""
    own = words_of(value)
    if kind in ("secret", "url") or not own:
        return value
    if kind in ("email", "username", "ip", "date"):
        return value.casefold().replace(" ", "")
    is_long = sum(map(len, own)) > 5 and not re.search(r"\d[./]\d", value[:5])
    return ("" if is_long or kind in ("postcode", "phone") else " ").join(own)
