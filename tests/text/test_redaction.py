"""Stand-ins: what is found, what is sent, and the way back."""

import gzip
import json
import logging
import random
import re
import textwrap
import unicodedata
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import strategies as st
from support import ROOT, assert_refused
from tiny import write_encoder

from dpjax import InputError, text
from dpjax.io.documents import read_text
from dpjax.lm.chat import ModelError
from dpjax.lm.heads import load_headed
from dpjax.text.redaction.finding import detect
from dpjax.text.redaction.names import TAGGER
from dpjax.text.redaction.patterns import find_patterns
from dpjax.text.redaction.protected import protect_found
from dpjax.text.redaction.rules import Rules
from dpjax.text.redaction.spans import KINDS, NAMES, blanked
from dpjax.text.redaction.visible import visible

KEY = jax.random.key(0)
DOCUMENTS = Path(__file__).parent / "documents"
BY_FORM = [kind for kind in KINDS if kind not in NAMES]
MEMO = (
    "Zoë Quixley paid 4111 1111 1111 1111 for Project Falcon. QUIXLEY's card is 4111111111111111."
)
TERMS = ["person: Zoë Quixley", "project falcon", r"card: /\d{4}( \d{4}){3}/"]


def hide(document=MEMO, question="", terms=TERMS, kinds=(), key=KEY):
    return text.protect(key, document, question, terms=terms, kinds=kinds, tagger=None)


def hide_all(documents, tagger, questions=None):
    """As `protect` on each, with one pass of the tagger."""
    pairs = zip(documents, questions or [""] * len(documents), strict=True)
    copies = [visible(part) for pair in pairs for part in pair]
    found = detect(copies, KINDS, tagger)
    return [
        protect_found(KEY, copies[i : i + 2], found[i : i + 2], Rules(), tagger)
        for i in range(0, len(copies), 2)
    ]


def left_of(hidden):
    """The letters and digits outside the spans, whatever their form and spacing."""
    plain = unicodedata.normalize("NFKD", blanked(hidden.document, hidden.spans))
    return "".join(filter(str.isalnum, plain))


@pytest.fixture(scope="module")
def tagger():
    try:
        return load_headed(TAGGER, "classifier")
    except (ModelError, ValueError) as error:
        pytest.skip(f"cannot fetch {TAGGER}: {error}")


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dpjax"), "handlers", [caplog.handler])
    return caplog


# What is found. Each value stands between « and ».

FORMS = {
    "email": ["«o'neil+x@mail.example.co.uk»", "«ann [at] acme [dot] com»"],
    "url": ["«https://a.example/b?c=1»", "«redis://app:pw1@db.internal:6379/0»", "«acme.io/a-b»"],
    "card": ["«4111-1111-1111-1111»", "«5500 0000 0000 0004»"],
    "iban": ["«DE89 3704 0044 0532 0130 00»", "«gb82west12345698765432»"],
    "phone": ["«+44 (0)20 7946 0958»", "«(212) 555-0147 ext. 12»", "(«07700 900123»)"],
    "id": [
        "«4111 1111 1111 1112»",
        "«536-22-1234»",
        "«AC-0099172»",
        "卡号«5500000000000005»",
        "booking «XK7P2Q»",
        "**** **** **** «4242»",
        "bleep «4412»",
        "session=«abc123def»",
        "host = «pg-prod-03»",
    ],
    "ip": ["«2001:db8::8a2e:370:7334»", "«203.0.113.9»:22"],
    "date": [
        "«3rd of March 2021»",
        "«2021-03-04»T10:00",
        "«4 july»",
        "on «30/5» w/ her",
        "the «twenty-first of May, 2021»",
        "«1 Jan '85»",
        "«3-5 March»",
        "«6TH SEPT»",
        "«5 Jun 75».",
        "«March 3rd-5th, 2021»",
        "生于«1980年3月5日»",
    ],
    "address": ["«221B Baker Street»", "«22-24 Mill Lane»", "«Hauptstraße 5»", "at «14 elm close»"],
    "postcode": ["«LS6 2QT»", "«ls6 2qt»", "zip «3520»"],
    "username": [
        "/home/«tbrandt»/app",
        "user=«kwame»",
        "«@ann_lee»",
        "«@ann-lee»",
        "uid=«svc_pay»;",
        "<«nightowl»> hi",
    ],
    "secret": [
        "the wifi password is «sunflower»",
        'DB_PASSWORD="«two words»"',
        "PIN «4921»",
        "admin_password: «wicked»",
        "PASSWORD_PROD=«swordfish»",
        "<password>«open sesame»</password>",
        'key="Password" value="«tigerlily»"',
        "define('DB_PASS', '«bluemoon»')",
        "curl -u «admin:letmein»",
        "run --api-token «qwertyuiop»",
        "mysql -u root -p«MyS3cret»",
        "the passphrase is «purple otter lantern»",
        "«sk-proj-abcdefghijklmnop»",
        "«Zm9vYmFyMTIzNDU2Nzg5MGFi»",
        "-----BEGIN PRIVATE KEY----- «MIIEvQIBADANBg kqhkiG9w0BAQ==» -----END",
    ],
}
MARKED = [(kind, marked) for kind, forms in FORMS.items() for marked in forms]
PLAIN = [
    "up 12.5% to $45000, or 1,250,000 at 10:30 in the 19th-century",
    "1000 mg, 500mg/5mL, 2000 IU, BP 120/80 135/85, viral load 45210, took 15234 ms",
    "the password is incorrect, exit code 137, see config.yaml and SHA-256",
    "1500 kPa, 2000 V, 1900 Hz and 1250 sq ft, and we sold 1750 tickets",
    "the password is stored somewhere safe.",
    "password_min_length = 12, token_type: bearer, host: localhost, <samp> a tag </samp>",
    "CK 1850, troponin was 2010, insulin 10-12-14 units",
    "the user agreed that she may march, for EUR 125450 or 1 250 000 kr",
]


def unmarked(marked):
    return re.sub("[«»]", "", marked)


def test_each_value_is_found_whole_and_with_its_kind():
    for kind, marked in MARKED:
        sentence = f"It is {unmarked(marked)} and then some."
        found = [(sentence[start:end], kind) for start, end, kind in find_patterns(sentence)]
        assert found == [(re.search("«(.*)»", marked)[1], kind)]


def test_quantities_and_prose_stay():
    assert [find_patterns(line) for line in PLAIN] == [[]] * len(PLAIN)


def test_each_line_of_a_column_is_a_value_of_its_own():
    hidden = hide("07700 900123\n07700 900456", "Who has 07700900456?", [], "phone,id")
    assert hidden.question == f"Who has {hidden.text.splitlines()[1]}?"


def test_a_key_or_an_address_is_followed_over_a_lines_end():
    for value in ("accounts.paya\nble@acme.example", "ann@acme.\ncom", "https://a.io/x7\nkq9z"):
        assert left_of(hide(f"See\n{value}\nThanks", terms=[], kinds=BY_FORM)) == "SeeThanks"


def test_dr_before_a_flat_is_a_street():
    assert left_of(hide("12 Lake Shore Dr Apt 4, Dr Who", terms=[], kinds="address")) == "DrWho"


def test_a_secret_does_not_take_the_next_lines_setting():
    settings = "DB_PASS=letmein\nSMTP_HOSTS = 2\nsecret: hunter2\nmax_conns: 5"
    assert left_of(hide(settings, terms=[], kinds=BY_FORM)) == "DBPASSSMTPHOSTS2secretmaxconns5"


def test_a_name_inside_a_files_name_is_hidden():
    assert left_of(hide("Zoë Quixley: quixley2.pdf, payslipQuixley.doc")) == "pdfdoc"


def test_a_day_in_words_is_the_same_day():
    spelt, digits, month = hide(
        "the third of May; 3 May; in May.", terms=[], kinds="date"
    ).stand_ins
    assert spelt == digits != month


def test_a_text_in_a_script_that_the_tagger_cannot_read_is_refused():
    with pytest.raises(InputError, match="the document is mostly not in Latin letters"):
        text.protect(KEY, "患者李明住在北京市朝阳区。" * 3)


def test_a_word_with_vowel_signs_has_one_stand_in():
    hidden = hide("Ask राहुल शर्मा now.", terms=["person: राहुल शर्मा"])
    _, surname = hidden.stand_ins[0].split()
    assert hidden.restore(f"Mr {surname}") == "Mr शर्मा"


def test_a_closing_quote_ends_a_secret():
    assert left_of(hide('secret="hunter2"\nmysqld', terms=[], kinds=BY_FORM)) == "secretmysqld"


def test_a_terms_other_spellings_are_hidden_and_an_idle_rule_is_named(warnings):
    terms = ["O'Brien", "Person:Wei Li", "Project Falcon", "/zed/i", "Bluefin", "Smith-Jones"]
    written = "O’Brien and Ms Li. **Project** **Falcon**, Zed, Blue-\nfin, Smith-\nJones"
    assert left_of(hide(written, terms=terms)) == "andMs"
    assert "'Wei Li' matches nothing" in warnings.text


def test_a_value_of_the_question_is_hidden_in_the_document_too():
    hidden = hide("Ask 778 899 now.", "Is it #778-899?", [r"/(?<=#)[\d-]+/"])
    assert "778" not in hidden.text + hidden.question


def test_the_kinds_can_be_chosen():
    line = "On 3 May 2021, in 2021, at a@b.example."
    assert left_of(hide(line, terms=[], kinds="email")) == "On3May2021in2021at"
    assert left_of(hide(line, terms=[], kinds=["date"])) == "Oninatabexample"
    all_but = [f"no-{kind}" for kind in (*NAMES, "date")]
    assert left_of(hide(line, terms=[], kinds=all_but)) == "On3May2021in2021at"
    for kinds, cause in {"persn": "did you mean", "person": "only a tagger"}.items():
        with pytest.raises(InputError, match=cause):
            hide(line, kinds=kinds)


def test_what_looks_like_a_name_or_a_code_and_is_left_is_listed():
    hidden = hide("Then Quixley met Brown and zentara at gate x7k2, with 2000 mg of aspirin.")
    assert hidden.suspicious == ["Brown", "zentara", "x7k2"]


# The documents: all that must be hidden, and all that must stay.

CASES = {
    "bare_url.txt": ("portal|brightwater|results|imgur|kq7xz", "The records are at"),
    "capitals.txt": ("MARK|KING|JOHN|WOOD", "Payment to|CARDHOLDER"),
    "clinical.txt": ("", "metformin 1000 mg|148/92|HIV|Penicillin"),
    "email.txt": ("niamh|keane|clinic|r&|lead|acme", "Write to|today"),
    "informal.txt": (
        "priyanka|deepak|zentara|Tr0ub|&3|4471|LD68|KXP|HB|042|Gareth|Pugh|linkedin|garethpugh",
        "brother-in-law|password was|door code is|laptop",
    ),
    "line_wrap.txt": (r"\d|April|accounts|payable|brightwater", "until the case is closed"),
    "rare_words.txt": ("", "hypothyroidism|levothyroxine|15 milligrams"),
    "rent.txt": ("January|May|202", "$1500|$1600|$2000|$2050"),
    "roles.txt": ("04|29|09", "The Consultant shall|the Company. The Company|30 days"),
    "signed.txt": (r"(?i)raghunathan|P\.", "The agreement was signed by"),
    "surname_first.txt": ("(?i)wojciechowski|marek", "Bed 4|allergic to nuts"),
    "wide_digits.txt": (r"\d", "after six"),
    "wrapped.txt": (r"\d|Maria|Okonkwo|July|Leeds|LS|QT|GB|JK|C\.|March", "Her VAT number is"),
    "soft_hyphen.html": ("Hen|rietta|Aber|crombie|Barthol|omew|Winter|bottom", "as guarantor"),
    "other_spaces.docx": (r"\d|June|October|LS|QT", "Her postcode is"),
    "ligature.pdf": ("Cli|Gri|ths|So|Du", "The lease was signed by"),
    "letter.pdf": (
        "(?i)aldhelm|wexcombe|swindon|SN|fiona|achterberg|larkhill|priory|marlborough|jun|marek"
        r"|wojciechowski|rose|mill|aldbourne|hope|kennet|singh|30/5|agnieszka|green|july|amara"
        r"|nwosu|blake|btinternet|(?<!\d)(?!148|145000|000)\d{3}",
        "Parkinson's disease|type 2 diabetes|HIV|Biktarvy|148/92|145000|CHA2DS2-VASc|ECG"
        "|Apixaban 5 mg|Ticagrelor|Penicillin|Consultant Cardiologist|will see him",
    ),
}
QUESTIONS = {"surname_first.txt": "What is Marek Wojciechowski allergic to?"}


@pytest.fixture(scope="module")
def cases(tagger):
    documents = [read_text(DOCUMENTS / name) for name in CASES]
    questions = [QUESTIONS.get(name, "") for name in CASES]
    return dict(zip(CASES, hide_all(documents, tagger, questions), strict=True))


@pytest.mark.guards
@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_document_keeps_its_meaning_and_none_of_its_values(cases, name):
    hidden, (secret, kept) = cases[name], CASES[name]
    assert not re.search(secret or "\0", blanked(hidden.document, hidden.spans).replace("\0", " "))
    assert bool(hidden.spans) == bool(secret)
    assert [each for each in kept.split("|") if each not in " ".join(hidden.text.split())] == []
    assert hidden.restore(hidden.text) == hidden.document


@pytest.mark.guards
@pytest.mark.slow
def test_a_person_is_one_person_and_a_login_is_another_value(cases):
    patient = cases["surname_first.txt"]
    last, first = re.match(r"Re: (\w+), (\w+)\.", patient.text).groups()
    assert patient.question == f"What is {first} {last} allergic to?"
    assert f"Mr {last} is" in patient.text
    login, person = cases["signed.txt"].stand_ins
    assert cases["signed.txt"].restore(f"{person} is {login}") == "P. Raghunathan is praghunathan"


WRITTEN = [
    "Interviewer: Who came?\n«Anil»: Nobody came that day.\nInterviewer: Why?\n«Anil»: It rained.",
    "Subtotal: 4. Qty: 2. Note: none. Subtotal: 5. Qty: 3. Note: two.",
    "my flat is at «48 kingsmead rd», «bath» «ba1 2ae». ask «rose» about it",
    "«grace hopper»,«gh@navy.example»\n«Brown»,«brown@x.example»",
    '«HALVORSEN MARINE» ("Disclosing Party") pays the Purchase Price. Witness: «HOPE WHITE».',
    "«Adeyemi» has Type 1 Diabetes and Atrial Fibrillation, and takes Ramipril and Folic Acid.",
    "She was diagnosed with Ehlers-Danlos, and then with Takotsubo cardiomyopathy.",
    "It was signed by «राहुल शर्मा», «山田太郎» and «דוד כהן», for 5 μg of αβ.",
    "Name\tPay\n«White, Frank»\t£9",
    "By: /s/ «Bill Gates-Hall»",
    "Vraylar was increased to 3 mg. Continue Ocrevus. We will start «Ifeoma» on 2000 IU.",
]


@pytest.mark.slow
def test_names_are_told_from_labels_roles_and_medical_terms(tagger):
    for marked, hidden in zip(WRITTEN, hide_all([*map(unmarked, WRITTEN)], tagger), strict=True):
        found = [hidden.document[start:end] for start, end, _ in hidden.spans]
        assert found == re.findall("«(.*?)»", marked)


@pytest.mark.slow
def test_names_are_found_however_a_document_is_wrapped_or_encoded(cases, tagger):
    rng = random.Random(0)
    changed = [rewritten(each.document, rng.randint(20, 70), rng) for each in cases.values()]
    for name, hidden in zip(CASES, hide_all(changed, tagger), strict=True):
        assert is_within(left_of(hidden), left_of(cases[name])), name


# Wrapping and encoding.


def rewritten(document, width, rng):
    """The same text to a person, wrapped anew and in other forms of its characters."""
    lines = [textwrap.fill(line, width, break_long_words=False) for line in document.split("\n")]
    changes = [
        (" ", lambda _: rng.choice(" \u00a0\u202f\u2009\u3000")),
        (r"[0-9A-Za-z@]", lambda c: chr(ord(c[0]) + 0xFEE0)),
        ("f[fi]", lambda c: "ﬀ" if c[0] == "ff" else "ﬁ"),
        (r"(?<=\w)(?=\w)", lambda _: rng.choice("\u00ad\u200b\u2060")),
        ("['-]", lambda c: "’" if c[0] == "'" else "\u2011"),
        (r"[^\0-\x7f]", lambda c: unicodedata.normalize("NFD", c[0])),
        ("\n", lambda _: rng.choice(["\r\n", " \n", "\n  ", "\n> "])),
    ]
    document = "\n".join(lines)
    for pattern, change in changes:
        share = rng.choice([0, 0.3, 1])
        document = re.sub(
            pattern, lambda c, p=share, new=change: new(c) if rng.random() < p else c[0], document
        )
    return document


def is_within(part, whole):
    rest = iter(whole)
    return all(character in rest for character in part)


PHRASES = st.sampled_from([*(unmarked(marked) for _, marked in MARKED), *PLAIN, MEMO])


@hypothesis.settings(max_examples=150)
@hypothesis.given(
    st.lists(PHRASES, min_size=1, max_size=5), st.integers(1, 60), st.integers(0, 999)
)
def test_wrapping_or_encoding_never_lets_more_out(phrases, width, seed):
    document = ", and ".join(phrases)
    changed = rewritten(document, width, random.Random(seed))
    before, after = (left_of(hide(each, kinds=BY_FORM)) for each in (document, changed))
    assert is_within(after, before)


# Stand-ins, and the way back.

PIECES = st.one_of(PHRASES, st.text(max_size=5), st.integers(1490, 2110).map(str))


@hypothesis.settings(max_examples=150)
@hypothesis.given(
    st.lists(PIECES, max_size=8), st.sampled_from(["", " ", "\n"]), st.integers(1, 60)
)
def test_restoring_what_was_sent_gives_the_document(pieces, gap, width):
    document = gap.join(pieces)
    document += gap + rewritten(document, width, random.Random(width))
    terms = [*TERMS, "place: /[a-f]{2}/", "date: /[!-/]./", "weekday: /[x-z]/"]
    # The text also holds its own stand-ins, as they are.
    document += gap + hide(document, terms=terms, kinds=BY_FORM).text
    hidden = hide(document, terms=terms, kinds=BY_FORM)
    assert hidden.restore(hidden.text) == document


def test_a_value_has_one_stand_in_wherever_and_however_it_is_spelt():
    hidden = hide(question="Did zoë  quixley pay 4111-1111-1111-1111?")
    person, card, _, surname, again = hidden.stand_ins
    assert (surname, again) == (person.split()[1], card)
    assert hidden.question == f"Did {person} pay {card}?"
    answer = f"{person.upper()}, by {card.replace(' ', '')}"
    assert hidden.restore(answer) == "Zoë Quixley, by 4111 1111 1111 1111"


def test_initials_fit_the_first_name_and_keep_people_apart():
    people = ["Ann Lee", "A. Lee", *(f"{letter}. Lee" for letter in "BCDEFGHIJKLMNOPQRSTUVWXYZ")]
    hidden = hide("; ".join(people), terms=["person: /[A-Z][^;]+/"])
    assert hidden.stand_ins[1][0] == hidden.stand_ins[0][0]
    assert [hidden.restore(f"By {made}!") for made in hidden.stand_ins] == [
        f"By {person}!" for person in people
    ]


def test_what_is_sent_does_not_depend_on_the_values():
    other = "Jo Berg paid 5500 0000 0000 0004 for Project X. Berg's card is 5500000000000004."
    assert hide(other, terms=["person: Jo Berg", "project x", TERMS[2]]).text == hide().text


def test_stand_ins_do_not_depend_on_the_rest_of_the_text_and_a_doubt_is_named(warnings):
    (made,) = hide("Born 1961.", terms=[], kinds="date").stand_ins
    hidden = hide(f"Born 1961. Paid ${made}.", terms=[], kinds="date")
    assert hidden.stand_ins == [made]
    assert hidden.restore(f"${made}") == f"${made}"
    assert hidden.restore(f"Born {made}") == "Born 1961"
    assert hidden.restore(f"It was ${made}, in {made}") == f"It was ${made}, in 1961"
    assert not warnings.text
    assert hidden.restore(made) == made
    assert "also the stand-in for 1961" in warnings.text


def test_an_amount_never_comes_back_as_a_date():
    schedule = read_text(DOCUMENTS / "rent.txt")
    amounts = re.findall(r"\$\d+", schedule)
    for seed in range(30):
        hidden = hide(schedule, "Due on 1 May 2025?", [], "date", jax.random.key(seed))
        assert f"due on {hidden.question[7:-1]} is $1600" in hidden.text
        assert [hidden.restore(f"{each} or {each[1:]}") for each in amounts] == [
            f"{each} or {each[1:]}" for each in amounts
        ]


def test_many_values_of_a_small_kind_stay_apart():
    years = [str(year) for year in range(1000, 2100)]
    hidden = hide(" ".join(years), terms=[r"year: /\d+/"])
    assert len(hidden.table) == len(years)
    assert [hidden.restore(f"({made})") for made in hidden.stand_ins[::99]] == [
        f"({year})" for year in years[::99]
    ]


def test_a_date_is_one_value_in_any_form_and_comes_back_from_a_part():
    written = "23 July 1958, 1958-07-23, 23/07/1958, 1958, 1/12/2024, 11/2/2024"
    hidden = hide(written, terms=[], kinds="date")
    assert len(set(hidden.stand_ins[:3])) == 1
    assert len(hidden.table) == 4
    month, day, year = re.findall(r"\w+", hidden.stand_ins[0])
    assert hidden.stand_ins[3] == year
    answers = [year, f"{day} {month} {year}", f"{month} {year}", f"On {hidden.stand_ins[5]}"]
    expected = ["1958", "23 July 1958", "July 1958", "On 11/2/2024"]
    assert list(map(hidden.restore, answers)) == expected


# With noise.


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.lists(st.text(" é日\n,a", max_size=4), min_size=3, max_size=3))
def test_covering_drops_every_token_of_a_value_and_no_other(tiny, parts):
    vocabulary, document = text.load_vocabulary(tiny), "Ж9Ж".join(parts)
    hidden = hide(document, terms=["/Ж9Ж/"])
    release = text.Release(vocabulary.encode(document), vocabulary, "none", None)
    assert hidden.cover(release).text == hidden.text


def test_the_document_is_encoded_once_for_any_number_of_answers(tiny, monkeypatch):
    hidden, vocabulary = hide(), text.load_vocabulary(tiny)
    sent = hidden.cover(text.Release(vocabulary.encode(MEMO), vocabulary, "none", None))
    encode, encoded = text.Vocabulary.encode, []
    monkeypatch.setattr(text.Vocabulary, "encode", lambda v, x: encoded.append(x) or encode(v, x))
    assert hidden.restore(hidden.stand_ins[0], sent) == "Zoë Quixley"
    assert MEMO not in encoded


def test_noise_spares_the_stand_ins_and_the_answer_is_restored(tiny):
    hidden = hide()
    sent = hidden.cover(text.sanitize(KEY, MEMO, text.load_vocabulary(tiny), epsilon=5))
    assert sent.text != hidden.text
    assert all(made in sent.text for made in hidden.stand_ins)
    assert "given those spans" in str(sent.guarantee)
    assert hidden.restore(sent.text, sent) == MEMO
    assert hidden.restore(sent.text[:-1], sent).startswith(MEMO[:60])


# The commands.


@pytest.fixture
def command(dpjax, tiny):
    Path("memo.txt").write_text(MEMO)
    Path("terms.txt").write_text("# ours\n" + "\n".join(TERMS), "utf-16")
    return lambda name, *words: dpjax(name, "memo.txt", *words, "--embeddings", tiny)


OWN = ("--protect", "terms.txt", "--kinds", "none")


@pytest.mark.parametrize("noise", [("--epsilon", 40), ("--epsilon", "inf"), ()])
def test_a_server_never_sees_a_value_and_the_answer_has_it(command, server, noise):
    words = ["What did Quixley pay for?", *OWN, *noise, "--server", server.url, "--model", "m"]
    shown = command("ask", *words, "--dry-run").out
    made = re.search(r"Project (\w+) +Project Falcon", shown)[1]
    assert not server.requests
    server.script, server.reply = [500], lambda prompt: rf"\boxed{{{made}}}"
    assert command("ask", *words).out == "Falcon\n"
    assert made in server.prompts[0]
    assert not re.search(rb"(?i)quixley|falcon|4111 ?1111|Zo(\xc3|\\u)", b"".join(server.requests))
    assert not [p for p in Path("state").rglob("*.json") if made.encode() in p.read_bytes()]


def test_only_a_guarantee_that_holds_is_printed(command, dpjax):
    def guarantee(*words):
        return re.findall("Guarantee: .*", command("sanitize", *words).err)

    assert "outside the replaced spans" in guarantee(*OWN, "--epsilon", 5)[0]
    assert "outside any stand-ins" in dpjax("budget").out
    assert "outside" not in guarantee("--protect", "none", "--epsilon", 5)[0]
    assert guarantee(*OWN) == []
    plain = command("sanitize", "--protect", "none")
    assert plain.out == MEMO
    assert "the whole text is sent as it is" in plain.err


def test_a_dry_run_lists_what_is_found_and_what_is_suspicious(command):
    shown = command("ask", "Who?", "--kinds", "card", "--reader", "extractive", "--dry-run").out
    assert re.search(
        r"card +2 .* 4111 1111 1111 1111\n=+ suspicious.*\nZoë, Quixley, Falcon", shown
    )
    assert "4111" not in shown.splitlines()[-1]


def test_bad_input(command, dpjax, tiny):
    assert_refused(command("sanitize", *OWN, "--cap", 2), "give a finite --epsilon")
    assert_refused(command("sanitize", *OWN[:2], "--protect", "none"), "replaces nothing")
    assert_refused(command("sanitize", *OWN, "--tagger", "x"), "asks for none")
    assert_refused(command("sanitize", "--epsilon", 5, "--release", "r"), "show the values")
    assert command("sanitize", *OWN, "--epsilon", 5, "--budget", 9).status == 0
    Path("copy.txt").write_text(MEMO)
    assert dpjax("sanitize", "copy.txt", *OWN, "--embeddings", tiny).status == 2
    assert "budget of epsilon=9, and text without noise" in command("sanitize", *OWN).err
    for line, cause in {"/(/": "line 1", "persn: A": "did you mean", "!Paris": "nothing"}.items():
        Path("terms.txt").write_text(line)
        assert_refused(command("sanitize", *OWN), cause)


@pytest.mark.slow
@pytest.mark.usefixtures("tagger")
def test_stand_ins_are_the_default_and_a_file_adds_to_them(command):
    Path("memo.txt").write_text("Will Turner will meet Acme Corp in Paris. will turner says so.")
    assert not re.search("(?i)turner|acme|paris", command("sanitize").out)
    Path("terms.txt").write_text("!Paris")
    sent = command("sanitize", "--protect", "terms.txt").out
    assert re.fullmatch(r"(\w+ \w+) will meet \w+ Corp in Paris\. \1 says so\.", sent)


@pytest.mark.slow
def test_the_tagger_reads_a_long_text_in_windows(tmp_path):
    """A head that calls every word a place must cover every word, whatever the window."""
    folder = write_encoder(tmp_path)
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    head = {"classifier.weight": np.zeros((2, 16), "f"), "classifier.bias": np.float32([0, 9])}
    safetensors.numpy.save_file(weights | head, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"id2label": {"0": "O", "1": "B-LOC"}}))
    document, read = "Ab; Cde; " * 3000, []
    hidden = text.protect(KEY, document, tagger=str(folder), progress=read.append)
    assert (len(hidden.spans), len(hidden.table), sum(read)) == (6000, 2, len(document))


@pytest.mark.slow
@pytest.mark.parametrize("width", [10**6, 30])
def test_few_marked_values_get_out(tagger, width):
    if not (path := ROOT.parent / "shared/data/pii-sample.json.gz").exists():
        pytest.skip(f"needs {path.name}")
    records = json.loads(gzip.decompress(path.read_bytes()))
    documents = [
        "\n".join(textwrap.fill(line, width) for line in record["full_text"].split("\n"))
        for record in records
    ]
    out = []
    for record, hidden in zip(records, hide_all(documents, tagger), strict=True):
        sent = " ".join(hidden.text.split())
        for span in record["spans"]:
            value = " ".join(span["entity_value"].split())
            if len(value) >= 6 and span["entity_type"] != "TITLE":  # a role is no name
                out.append(span["entity_type"] if value in sent else "")
    assert np.mean(list(map(bool, out))) < 0.02
    assert not {"CREDIT_CARD", "IBAN_CODE", "EMAIL_ADDRESS", "PHONE_NUMBER"} & set(out)


@pytest.mark.slow
def test_the_span_reader_and_the_meter(tagger, smol):
    filler = "The committee met again, and nothing was decided about the budget. " * 45
    document = f"{filler}The bridge was designed by Maria Okonkwo in 1987. {filler}"
    hidden = text.protect(KEY, document, "Who designed the bridge?")
    sent = hidden.cover(text.sanitize(KEY, document, smol, epsilon=9))
    answer = text.read(sent, hidden.question, text.SpanReader(), chunk=550)
    assert "Okonkwo" not in answer
    assert hidden.restore(answer, sent) == "Maria Okonkwo"
    found = text.leaks(text.sanitize(KEY, filler[:800], smol, epsilon=6), filler[:800])
    assert found.with_context > found.alone
