"""Made-up values of each kind. They come from a generator alone, which never sees a real value."""

import random

_STARTS = """Al Ash Bar Bel Bran Cal Car Cor Dal Dar Del El Fal Fen Gar Glen Hal Har Jar Kel Ken Lan
Lor Mal Mar Mel Nor Or Pel Ral Ren Ros Sal Sel Tal Tor Val Ver Wel Wil"""
_MIDDLES = "a ba da de di en er i in ing ka la le li ma mi na ne o ra re ri sa ta ti va ve vi"
_ENDS = {
    "first": "a an as el en ia ik in is on us",
    "last": "by ford ley low man mont rick sen son ton wick well",
    "place": "borough bury dale field gate ham haven land mouth port stead ville",
    "name": "an ex ic ion is or um",
}
BODIES = ("Group", "Company", "Holdings", "Institute", "Partners", "Association", "Corporation")
_ROADS = "Street Road Avenue Lane Drive"
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"


def invent(kind: str, rng: random.Random, crowding: int = 0) -> str:
    """`crowding` counts the draws that were taken already, and widens the choice."""
    wider = crowding // 8

    def word(ending: str) -> str:
        lists = [_STARTS, *[_MIDDLES] * (1 + wider), _ENDS[ending]]
        return "".join(rng.choice(each.split()) for each in lists)

    def digits(size: int) -> str:
        return str(rng.randrange(10 ** (size - 1), 10**size))

    def year() -> int:
        return rng.randrange(1500, 2100 + 500 * wider)

    forms = {
        "person": lambda: f"{word('first')} {word('last')}",
        "organisation": lambda: f"{word('name')} {rng.choice(BODIES)}",
        "place": lambda: word("place"),
        "name": lambda: word("name"),
        "address": lambda: f"{digits(3)} {word('last')} {rng.choice(_ROADS.split())}",
        "email": lambda: f"{word('first')}.{word('last')}@example.com".lower(),
        "url": lambda: f"https://{word('name')}.example.org".lower(),
        "ip": lambda: "10.{}.{}.{}".format(*rng.randbytes(3)),
        "phone": lambda: f"+1 {digits(3)} 555 {digits(4)}",
        "card": lambda: " ".join(["9" + digits(3), *(digits(4) for _ in range(3))]),
        "iban": lambda: f"XA{digits(2)}{digits(18)}",
        "id": lambda: digits(9),
        "year": lambda: str(year()),
        "date": lambda: f"{rng.choice(_MONTHS.split())} {rng.randint(1, 28)}, {year()}",
        "weekday": lambda: rng.choice(_DAYS.split()) if wider < 8 else word("name") + "day",
    }
    return forms[kind]()
