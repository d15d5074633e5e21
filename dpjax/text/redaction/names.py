"""Finding people, places and organisations: by a tagger, and by the words that introduce them."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy.special

from dpjax.errors import InputError
from dpjax.lm.heads import Headed, Window
from dpjax.text.redaction import words
from dpjax.text.redaction.spans import NAMES, SIGNS, WORD, Span, merged, text_before, words_of

TAGGER = "dslim/bert-base-NER"
_KINDS = {"PER": "person", "ORG": "organisation", "LOC": "place"}
_WINDOW, _OVERLAP = 254, 24  # tokens
_BATCH = 32  # windows
# The least chance of being a name. A miss costs more than a false alarm.
_LEAST, _LEAST_IF_UNKNOWN = 0.3, 0.03
_COMMON = 8000  # a place in the tagger's vocabulary, within which Smith is and Mason is not
_JOINS = re.compile(r" ?[-'.&]? ?")

# The default tagger reads only Latin letters. One or two Greek ones are a symbol, as in 5 μg.
_OTHER_LETTER = r"[^\W\d_\0-\u036f\u1d00-\u1eff\u2000-\u2bff]"
_OTHER_WORD = rf"(?![Α-ω]{{1,2}}(?!{_OTHER_LETTER})){_OTHER_LETTER}(?:{_OTHER_LETTER}|[{SIGNS}])+"
_OTHER_SCRIPT = re.compile(rf"{_OTHER_WORD}(?:[ -]{_OTHER_WORD})*")
_LONGEST_NAME = 30  # letters

_NAME_WORD = r"(?:[A-Z]\. ?){0,3}[^\W\d_]{2,}(?:['-][^\W\d_]{2,})?"
_TITLE = r"\b(?i:mrs?|mx|dr|prof)\b\.?|\b(?:[Mm]s\.?|Miss|Sir|Dame|Nurse|Doctor|Professor|Judge)"
_RELATIVE = (
    "wife|husband|partner|son|daughter|mother|father|mum|mom|dad|brother|sister|friend|colleague"
    "|neighbou?r|boss|aunt|uncle|cousin|nurse"
)
_PERSON_CUE = re.compile(
    rf"(?:(?P<sure>{_TITLE}|(?i:\b(?:my|his|her|full|first|last) name(?: is|'s)|\bsurname(?: is)?))"
    rf"|(?i:\b(?:dear|hi|hello|thanks|regards|sincerely|signed by|calls? me|{_RELATIVE}),?"
    r"|\b(?:name|cardholder|patient|signed|attn|cc|witness|tenant|landlord|employee):))"
    rf"\s(?=(?P<name>{_NAME_WORD}(?: {_NAME_WORD}){{0,2}}))"
)
_TO_SOMEONE = re.compile(r"(?i)\b(?:tell|told|ask(?:ed)?|ping|(?:spoke|speak|talk(?:ed)?) to) \Z")
_NO_SPEAKERS = words.SMALL_WORDS | words.ROLES | words.LABELS | {"cc", "fwd", "note", "re", "todo"}
_SPEECH = re.compile(r":(?: [^\W\d_][\w']*[,?!]?){3}(?![\w:])")
_LABEL_ENDING = re.compile(r"(?:[ts]ion|ment|ings?|ies|ity|ator|ewe[er]|name|word|mail|ed)s?\Z")
_CAPITALISED = r"[^\W\d_a-z][\w&'-]{1,30}"
_BY_FORM = {
    "organisation": re.compile(
        rf"\b(?:{_CAPITALISED} (?:& )?){{0,3}}{_CAPITALISED},? "
        r"(?:Ltd|LTD|Limited|LIMITED|Inc|INC|LLC|LLP|PLC|plc|GmbH|Corp|CORP)\b"
    ),
    "place": re.compile(rf"\b(?:{_CAPITALISED} ){{1,2}}(?:Street|Road|Lane|Avenue|Cottage|Farm)\b"),
    "name": re.compile(r"\b(?:Project|Operation) [A-Z][a-z]+\b"),
}

# What makes an unknown word a drug or a disease.
_DRUG_BEFORE = re.compile(
    r"(?i)\b(?:allerg(?:ic|y|ies)(?: to|:)|controlled (?:on|with)|doses? of|mg of|diagnosed with"
    r"|treated with|(?:medications?|meds):|(?:was|been|is) prescribed) (?:\w+-)?\Z"
)
_PERHAPS_DRUG_BEFORE = re.compile(
    r"(?i)(?:\b(?:takes?|taking|(?:started|commenced|is|remains) on|(?:dis)?continued?"
    r"|switched (?:from|to|from \w+ to))"
    r"|(?:\b(?:medications?|meds):|\d ?mg\b)(?:[^.:;]|\.\d){0,120}(?:,| and)) \Z"
)
_DOSE_AFTER = re.compile(
    r"(?i)(?: (?:(?:was|is|be) )?(?:increased|decreased|reduced|titrated) to)?"
    r" \(?[\d./]+ ?(?:mg|mcg|[µμ]g|ml|iu)\b"
    r"| (?:tablets?|capsules?|inhaler|injections?|infusions?|ointment|dose|prn)\b"
)
# These are done to a drug. To a person they are done with more words: start Ann on it.
_ORDER_BEFORE = re.compile(r"(?:\b(?i:(?:re)?start(?:ed)?|(?:dis)?continued?)|\bStop(?:ped)?) \Z")
_ORDER_AFTER = re.compile(r"[.;]| (?:because|due to|as before|today|tomorrow|next|for \d)\b")
_CONDITION_AFTER = re.compile(
    r"(?i) (?:disease|syndrome|palsy|lymphoma|sarcoma|thyroiditis|o?esophagus|virus|fever|score"
    r"|(?:coma )?scale|catheter|criteria|ana?emia|disorder|deficiency|ataxia|dystrophy|sclerosis"
    r"|\w{3,}(?:itis|opathy)|(?:[12] )?diabetes)\b"
)


def find_names(
    texts: Sequence[str], tagger: Headed, progress: Callable[[int], None]
) -> list[list[Span]]:
    """Return the names in each visible text. `progress` is told of the characters read."""
    found = []
    for text, tagged in zip(texts, _tag(texts, tagger, progress), strict=True):
        trimmed = (_trimmed(text, span) for span in merged([*_by_form(text), *tagged]))
        names = [span for span in trimmed if span and _is_name(text, span, tagger)]
        names += [*_in_chat(text, tagger), *_speakers(text, tagger)]
        whole = [_with_first_name(text, span, tagger) for span in names]
        whole = [_with_whole_surname(text, x, tagger) for x in [*_introduced(text, tagger), *whole]]
        if tagger.name == TAGGER:  # any word that it cannot read may be a name
            whole += [Span(*run.span(), "person") for run in _OTHER_SCRIPT.finditer(text)]
        found.append(merged(whole))
    return found


def check_script(text: str, what: str) -> None:
    """Refuse a text that is mostly in a script which the default tagger cannot read."""
    unread = len(re.findall(_OTHER_LETTER, text))
    if unread > max(_LONGEST_NAME, sum(map(str.isalpha, text)) / 2):
        raise InputError(
            f"{what} is mostly not in Latin letters, so {TAGGER} cannot find its names; give a "
            "tagger for its language, or list the names as terms and choose the kinds "
            + ",".join(f"no-{kind}" for kind in NAMES)
        )


def is_ordinary(word: str, tagger: Headed | None) -> bool:
    """Return whether English often has the word in lower case, as it has mark and not john."""
    if tagger and _rank(word.lower(), tagger) < np.inf:
        return len(word) > 3 or word.lower() in words.SMALL_WORDS or words.is_frequent(word)
    return words.is_frequent(word) and not (tagger and _rank(word.title(), tagger) < np.inf)


def is_often_a_name(word: str, tagger: Headed, margin: float = 1) -> bool:
    """Return whether the word is more frequent with a capital than without, as Mark is."""
    if word.lower() in words.SMALL_WORDS | words.ROLES | words.GENERIC:
        return False
    return _rank(word.title(), tagger) < margin * _rank(word.lower(), tagger)


def _rank(word: str, tagger: Headed) -> float:
    """Return a word's place in the tagger's public vocabulary, which lists frequent ones first."""
    pieces = tagger.pieces(word)
    return float(pieces[0]) if len(pieces) == 1 else np.inf


def _tag(texts: Sequence[str], tagger: Headed, progress: Callable[[int], None]) -> list[list[Span]]:
    """Return what the tagger takes for names. Only a batch of windows is held at a time."""
    labels = [tagger.config.get("id2label", {}).get(str(i), "") for i in range(tagger.outputs)]
    if "O" not in labels:
        raise InputError(f"{tagger.name} is no tagger of names: its labels have no O")
    found, done = [list[Span]() for _ in texts], [0] * len(texts)
    size = min(_WINDOW, tagger.encoder.shape.window - 2)
    windows = (
        (number, window)
        for number, text in enumerate(texts)
        for window in tagger.windows(
            text, size, _OVERLAP, functools.partial(_recased, tagger, text)
        )
    )
    while batch := list(itertools.islice(windows, _BATCH)):
        scores = tagger.scores([tagger.framed(window.tokens) for _, window in batch])
        for (number, window), logits in zip(batch, scores, strict=True):
            chances = scipy.special.softmax(logits[1:-1], axis=1)
            tagged = _tagged_words(texts[number], window, chances, labels, tagger)
            found[number] += _joined(texts[number], tagged)
            progress(window.places[-1][1] - done[number])
            done[number] = window.places[-1][1]
    progress(sum(map(len, texts)) - sum(done))
    return found


def _recased(tagger: Headed, text: str, start: int, end: int) -> str:
    """Return a word as a newspaper would print it: the tagger overlooks names in another case."""
    word = text[start:end]
    if len(word) < 2 or not word.isalpha() or words.is_medical(word):
        return word
    before, after = text_before(text, start), text[end : end + 40]
    if word.isupper():
        in_run = re.search(r"\b[A-Z]{2,}[,:.]? \Z|\b[A-Z]\.? \Z", before) or re.match(
            r",? [A-Z]{2,}\b", after
        )
        if in_run and word.lower() in words.SMALL_WORDS:
            return word.lower()
        is_word = len(word) > 4 or in_run or is_often_a_name(word, tagger)
        return word.title() if is_word and (in_run or _rank(word, tagger) == np.inf) else word
    if not word.islower() or len(word) < 3:
        return word
    if not is_ordinary(word, tagger):
        is_rare_word = words.in_dictionary(word) and not is_often_a_name(word, tagger)
        return word if is_rare_word and not _is_informal(text, start) else word.title()
    if not is_often_a_name(word, tagger, margin=2) or not _is_informal(text, start):
        return word
    # In "the mark" and "mark the box" it is a noun or a verb.
    articles = r"\b(?:the|a|an|my|your|his|her|our|their|this|that)\b"
    if re.search(rf"{articles} \Z", before) or re.match(rf" {articles}", after):
        return word
    previous = re.search(r"(\w+) \Z", before)
    follows_name = previous and (
        is_often_a_name(previous[1], tagger) or not is_ordinary(previous[1], tagger)
    )
    return word.title() if follows_name or is_often_a_name(word, tagger) else word


def _is_informal(text: str, place: int) -> bool:
    """Return whether the sentence or the message at a place starts in lower case."""
    openings = re.findall(r"(?:[.!?:\]>]\s|\n)\W?(\w)", text_before(text, place + 1, 300))
    return (openings[-1] if openings else text[max(place - 300, 0)]).islower()


def _tagged_words(
    text: str, window: Window, chances: np.ndarray, labels: list[str], tagger: Headed
) -> Iterator[tuple[Span, bool]]:
    """Yield each word of a name, and whether it begins one. Any of its pieces may show that."""
    outside = labels.index("O")
    for (start, end), rows in zip(window.places, np.split(chances, window.cuts[1:-1]), strict=True):
        word, chance = text[start:end], 1 - rows[:, outside].min()
        if chance < _LEAST_IF_UNKNOWN or not word[0].isalnum():
            continue
        if words.is_medical(word) or word.lower() in words.LABELS:
            continue
        is_known = words.in_dictionary(word)
        if chance < _LEAST and (is_known or not word[0].isupper() or len(word) < 4):
            continue
        votes = rows.sum(0) + rows[0]
        votes[outside] = 0
        mark, _, tag = labels[votes.argmax()].partition("-")
        kind = _KINDS.get(tag, "name")
        is_label = text.startswith(":", end) and is_ordinary(word, tagger)
        if is_label and kind != "person" and not is_often_a_name(word, tagger):
            continue
        if kind == "name" and not word.isalpha():
            continue  # such as B12. The patterns find codes
        if word.islower() and kind != "person" and _recased(tagger, text, start, end) != word:
            # Our own capital may be all that misled the tagger.
            signs = [not is_known, kind != "name", _is_informal(text, start)]
            signs += [word.endswith(("ian", "ese"))]  # of a people or a language
            is_proper = is_often_a_name(word, tagger) and not is_ordinary(word, tagger)
            if not is_proper and (sum(signs) < 2 or len(word) < 4 or is_ordinary(word, tagger)):
                continue
        yield Span(start, end, kind), mark == "B"


def _joined(text: str, tagged: Iterator[tuple[Span, bool]]) -> list[Span]:
    """Return the names that the tagged words make up."""
    names: list[Span] = []
    for span, begins in tagged:
        if names and _JOINS.fullmatch(gap := text[names[-1].end : span.start]):
            last = names[-1]
            is_short = re.search(r"\b\w\w?\Z", text[last.start : last.end])  # as in St. or J.
            ends_sentence = ". " in gap and not is_short
            if not ends_sentence and (not begins or span.kind == last.kind == "person"):
                names[-1] = last._replace(end=span.end)
                continue
        names.append(span)
    return names


def _by_form(text: str) -> Iterator[Span]:
    """Yield the names that one of their words gives away, such as Ltd."""
    for kind, pattern in _BY_FORM.items():
        yield from (Span(*found.span(), kind) for found in pattern.finditer(text))


def _introduced(text: str, tagger: Headed) -> Iterator[Span]:
    """Yield the people who follow a title, a greeting, a label or a word such as "wife"."""
    for cue in _PERSON_CUE.finditer(text):
        end = start = cue.start("name")
        for word in re.compile(_NAME_WORD).finditer(text, start, cue.end("name")):
            first = WORD.findall(word[0])[-1 if "." in word[0] else 0]
            is_label = text.startswith(":", word.end()) and words.is_frequent(first)
            is_other = first.lower() in words.SMALL_WORDS | words.ROLES or words.is_medical(first)
            is_name = is_often_a_name(first, tagger, margin=2) or not words.in_dictionary(first)
            is_other |= first.lower() in words.LABELS
            if end == start and first.istitle() and cue[0].strip(". ") in ("Mr", "Mrs", "Ms"):
                is_other = is_label = False  # Mr He, Mrs Judge
            if end == start and first[0].isupper():
                is_name = is_name or bool(cue["sure"]) or not text.startswith(" ", word.end())
            elif first.islower() and is_ordinary(first, tagger):
                is_name = is_name and bool(cue["sure"]) and cue["name"].islower()
            if is_label or is_other or not is_name:
                break
            end = word.end()
        if end > start:
            yield Span(start, end, "person")


def _in_chat(text: str, tagger: Headed) -> Iterator[Span]:
    """Yield the names in lower case that are spoken to, or that English only has with a capital."""
    for found in re.finditer(r"(?<![\w'./-])[a-z]{3,20}\b(?![.'(/-]\w\w)", text):
        word, before = found[0], text_before(text, found.start())
        if words.is_medical(word) or word in words.LABELS:
            continue
        if is_ordinary(word, tagger):
            is_name = is_often_a_name(word, tagger, margin=1.5) and bool(_TO_SOMEONE.search(before))
        else:
            is_common = _rank(word.title(), tagger) < _COMMON
            is_name = is_often_a_name(word, tagger) and (
                is_common or _is_informal(text, found.start())
            )
        if is_name:
            yield Span(*found.span(), "person")


def _speakers(text: str, tagger: Headed) -> Iterator[Span]:
    """Yield the names that stand before a colon more than once, as in a transcript."""
    labels = list(re.finditer(r"(?<!\S)[^\W\d_]{2,20}(?=:\s)", text))
    times = collections.Counter(label[0] for label in labels)
    talking = {label[0] for label in labels if _SPEECH.match(text, label.end())}
    for label in labels:
        word = label[0]
        if times[word] < 2 or word not in talking or (word.isupper() and len(word) < 4):
            continue
        if word.lower() in _NO_SPEAKERS or words.is_medical(word):
            continue
        is_rare = not is_ordinary(word, tagger) and not _LABEL_ENDING.search(word.lower())
        if is_rare or (word.islower() and is_often_a_name(word, tagger, margin=1.5)):
            yield Span(*label.span(), "person")


def _with_first_name(text: str, span: Span, tagger: Headed) -> Span:
    """Return a surname in lower case with the name before it, which is also a word, as grace is."""
    first = re.search(r"(?<![\w'-])([a-z]{3,20}) \Z", text_before(text, span.start))
    if span.kind != "person" or not first or not text[span.start : span.end].islower():
        return span
    is_name = is_often_a_name(first[1], tagger)
    return span._replace(start=span.start - len(first[0])) if is_name else span


def _with_whole_surname(text: str, span: Span, tagger: Headed) -> Span:
    """Return a person's name with the rest of Gates-Hall, or of a table's cell "White, Frank"."""
    if span.kind != "person":
        return span
    half = re.compile(r"-([A-Z][^\W\d_]+)\b").match(text, span.end)
    if half and half[1].lower() not in words.ROLES:
        span = span._replace(end=half.end())
    surname = re.search(r"\b([A-Z][^\W\d_]+), \Z", text_before(text, span.start))
    if (
        surname
        and text.startswith("\t", span.end)
        and is_often_a_name(surname[1], tagger, margin=3)
    ):
        span = span._replace(start=span.start - len(surname[0]))
    return span


def _trimmed(text: str, span: Span) -> Span | None:
    """Return a name without the small words and titles before it, or None if nothing is left."""
    leading = words.SMALL_WORDS | (words.ROLES if span.kind == "person" else words.TITLES)
    found = list(WORD.finditer(text, span.start, span.end))
    for word in found:
        # An initial, and names such as US, An and So.
        is_name = word[0].isupper() and (len(word[0]) == 1 or word[0] == "US")
        is_name |= word[0] in ("An", "So", "Do", "He", "Can") and span.kind == "person"
        if is_name or word[0].lower() not in leading:
            return span._replace(start=word.start())
    return None


def _is_name(text: str, span: Span, tagger: Headed) -> bool:
    """Return whether a span is a name, and no role, heading, drug or disease."""
    value, before = text[span.start : span.end], text_before(text, span.start)
    own = words_of(value)
    if len(value) < 2 or value.isdigit() or _is_medical_here(text, span):
        return False
    others = [word for word in own if word not in words.ROLES | words.GENERIC | words.SMALL_WORDS]
    if not others:
        return span.kind == "person" and own[-1] not in words.ROLES | {"company"}
    if span.kind == "name" and len(value) == 2:
        return False  # such as TV
    if span.kind == "name" and _is_clinical_term(text, span, tagger):
        return False
    if re.fullmatch(r"\w+(?:ing|ed) Part(?:y|ies)", value):
        return False  # such as Disclosing Party
    if span.kind == "person" or not all(is_ordinary(word, tagger) for word in others):
        return True
    if value.islower() and not _is_informal(text, span.start):
        return False
    is_term = len(own) == 1 and re.search(r'(?i)\b(?:the|this|each|any|such) "?\Z', before)
    is_heading = value.isupper() and len(value) > 4 and not words.GENERIC.intersection(own)
    is_plain = not any(is_often_a_name(word, tagger) for word in others)
    return not (is_plain and (own[-1] in words.ROLES or is_term or is_heading))


def _is_clinical_term(text: str, span: Span, tagger: Headed) -> bool:
    """Return whether a name is only English words among medical ones, as Folic Acid may be."""
    own = words_of(text[span.start : span.end])
    if own[0] in words.GENERIC or own[-1].endswith(("an", "ese", "ish", "i")):  # of a people
        return False
    if any(is_often_a_name(word, tagger) or not words.in_dictionary(word) for word in own):
        return False
    nearby = WORD.findall(text, max(span.start - 200, 0), span.end + 200)
    return sum(map(words.is_medical, set(nearby))) > 1


def _is_medical_here(text: str, span: Span) -> bool:
    """Return whether the words around a name make it a drug, or the name of a disease."""
    value, before = text[span.start : span.end], text_before(text, span.start)
    possessive = re.compile(r"'s?").match(text, span.end)
    first = words_of(value)[0]
    if first in words.EPONYMS and re.fullmatch(r"\w+(?:'s)?(?: Disease| Syndrome)?", value):
        after = possessive.end() if possessive else span.end
        is_known_alone = first in ("alzheimer", "parkinson", "crohn", "asperger", "tourette")
        if _CONDITION_AFTER.match(text, after) or (is_known_alone and (possessive or "'" in value)):
            return True
    if _DRUG_BEFORE.search(before) and not possessive:
        return True
    if re.search(r"(?i)\b(?:gave|given?|prescribed?|for|to) \Z", before) and span.kind == "person":
        return False
    if _DOSE_AFTER.match(text, span.end):
        return " " not in value
    if _CONDITION_AFTER.match(text, span.end):
        return " " not in value or span.kind != "person"
    is_clinical = _DOSE_AFTER.search(text, max(span.start - 400, 0), span.end + 400)
    is_ordered = _ORDER_BEFORE.search(before) and _ORDER_AFTER.match(text, span.end)
    if is_clinical and is_ordered and value.isalpha() and not words.in_dictionary(value):
        return True
    if span.kind == "person":
        return False
    if _CONDITION_AFTER.fullmatch(" " + value.rpartition(" ")[2]) and "'" not in value:
        # A firm's name may end in Score or Scale too, but no reading follows it.
        is_measure = value.lower().endswith(("score", "scale")) and span.kind == "organisation"
        return not is_measure or bool(re.search(r"\d", text[span.end : span.end + 10]))
    if " " in value or words.in_dictionary(value):
        return False
    if span.kind == "name" and re.search(r"(?i)\b(?:takes?|taking|started|stopped) \Z", before):
        return True
    return bool(is_clinical and _PERHAPS_DRUG_BEFORE.search(text_before(text, span.start, 150)))
