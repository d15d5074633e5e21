"""Stand-ins: what is found, what is sent, and the way back."""

import gzip
import json
import logging
import re
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import strategies
from support import ROOT, assert_refused
from tiny import write_encoder

from dpjax import text
from dpjax.lm.heads import load_headed
from dpjax.lm.hub import ModelError
from dpjax.text.redaction.finding import detect
from dpjax.text.redaction.names import TAGGER
from dpjax.text.redaction.patterns import find_patterns
from dpjax.text.redaction.protected import protect_found
from dpjax.text.redaction.rules import Rules, read_rules
from dpjax.text.redaction.spans import merged
from dpjax.text.redaction.stand_ins import spliced

KEY = jax.random.key(0)
MEMO = (
    "Zoë Quixley paid 4111 1111 1111 1111 for Project Falcon. QUIXLEY's card is 4111111111111111."
)
TERMS = ["person: Zoë Quixley", "project falcon", r"card: /\d{4}( \d{4}){3}/"]


def hide(document=MEMO, question="", terms=TERMS):
    return text.protect(KEY, document, question, terms=terms, tagger=None)


@pytest.fixture(scope="module")
def tagger():
    try:
        load_headed(TAGGER, "classifier")
    except (ModelError, ValueError) as error:
        pytest.skip(f"cannot fetch {TAGGER}: {error}")


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ("o'neil+x@mail.example.co.uk", "email"),
        ("https://a.example/b?c=1", "url"),
        ("4111-1111-1111-1111", "card"),
        ("4111 1111 1111 1112", "id"),
        ("DE89 3704 0044 0532 0130 00", "iban"),
        ("gb82west12345698765432", "iban"),
        ("+44 (0)20 7946 0958", "phone"),
        ("(212) 555-0147 ext. 12", "phone"),
        ("536-22-1234", "id"),
        ("AC-0099172", "id"),
        ("2001:db8::8a2e:370:7334", "ip"),
        ("3rd of March 2021", "date"),
        ("2021-03-04 10:00", "date"),
        ("221B Baker Street", "address"),
        ("Hauptstraße 5", "address"),
    ],
)
def test_a_value_is_found_whole(value, kind):
    assert merged(find_patterns(f"It is {value} and then some.")) == [(6, 6 + len(value), kind)]


def test_quantities_stay():
    assert not list(find_patterns("Up 12.5% to $45000, or 1,250,000 at 10:30 in the 19th-century."))


def test_a_value_has_one_stand_in_wherever_and_however_it_is_spelt():
    hidden = hide(question="Did zoë  quixley pay 4111-1111-1111-1111?")
    person, card, _, surname, again = hidden.stand_ins
    assert (surname, again) == (person.split()[1], card)
    assert hidden.question == f"Did {person} pay {card}?"
    assert (
        hidden.restore(f"{person.upper()}, by {card.replace(' ', '')}")
        == "Zoë Quixley, by 4111 1111 1111 1111"
    )


def test_what_is_sent_does_not_depend_on_the_values():
    other = "Jo van der Berg paid 5500 0000 0000 0004 for X. Berg's card is 5500000000000004."
    assert hide(other, terms=["person: Jo van der Berg", "x", TERMS[2]]).text == hide().text


def test_a_value_of_the_question_is_hidden_in_the_document_too():
    hidden = hide("Ask 778 899 now.", "Is it #778-899?", [r"/(?<=#)[\d-]+/"])
    assert "778" not in hidden.text + hidden.question


def test_many_values_of_a_small_kind_stay_apart():
    years = " ".join(map(str, range(1000, 2100)))
    hidden = hide(years, terms=[r"year: /\d+/"])
    assert hidden.restore(hidden.text).split()[::99] == years.split()[::99]


@hypothesis.settings(max_examples=25)
@hypothesis.given(strategies.lists(strategies.text(" é日\n,a", max_size=4), min_size=3, max_size=3))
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
    assert hidden.restore(sent.text, sent).startswith(
        "Zoë Quixley paid 4111 1111 1111 1111 for Project"
    )


@pytest.fixture
def command(dpjax, tiny):
    Path("memo.txt").write_text(MEMO)
    Path("terms.txt").write_text("# ours\n" + "\n".join(TERMS), "utf-16")
    return lambda name, *words: dpjax(name, "memo.txt", *words, "--embeddings", tiny)


@pytest.mark.parametrize("epsilon", [40, "inf"])
def test_a_server_never_sees_a_value_and_the_answer_has_it(command, server, epsilon):
    words = ["What did Quixley pay for?", "--protect", "terms.txt", "--epsilon", epsilon]
    words += ["--server", server.url, "--model", "m"]
    shown = command("ask", *words, "--dry-run").out
    made = re.search(r"(\w+) +Project Falcon", shown)[1]
    assert not server.requests
    server.script, server.reply = [500, ""], lambda prompt: rf"\boxed{{{made}}}"
    assert command("ask", *words).out == "Project Falcon\n"
    assert len(server.requests) == 4
    assert made in server.prompts[0]
    assert not re.search(rb"(?i)quixley|falcon|4111 ?1111|Zo(\xc3|\\u)", b"".join(server.requests))
    assert not [p for p in Path("state").rglob("*.json") if made.encode() in p.read_bytes()]


def test_bad_input(command, dpjax, tiny):
    inf = ("--epsilon", "inf", "--protect", "terms.txt")
    assert_refused(command("sanitize", *inf[:2]), "needs --protect")
    assert_refused(command("sanitize", *inf, "--cap", 2), "takes no --cap")
    assert_refused(
        command("sanitize", *inf[2:], "--epsilon", 5, "--release", "r"), "show the values"
    )
    assert command("sanitize", "--epsilon", 5, "--budget", 9).status == 0
    Path("copy.txt").write_text(MEMO)
    assert dpjax("sanitize", "copy.txt", *inf, "--embeddings", tiny).status == 2
    assert command("sanitize", *inf).err.count("budget of epsilon=9, and text without noise")
    for line, cause in {
        "/(/": "line 1",
        "persn: A": "did you mean",
        "!Paris": "only names",
    }.items():
        Path("terms.txt").write_text(line)
        assert_refused(command("sanitize", *inf), cause)


@pytest.mark.slow
def test_the_tagger_reads_a_long_text_in_windows(tmp_path):
    """A head that calls every word a place must cover every word, whatever the window."""
    folder = write_encoder(tmp_path)
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    head = {"classifier.weight": np.zeros((2, 16), "f"), "classifier.bias": np.float32([0, 9])}
    safetensors.numpy.save_file(weights | head, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"id2label": {"0": "O", "1": "B-LOC"}}))
    document, read = "ab; cde; " * 3000, []
    hidden = text.protect(KEY, document, tagger=str(folder), progress=read.append)
    assert (len(hidden.spans), len(hidden.table), sum(read)) == (6000, 2, len(document))


@pytest.mark.slow
def test_auto_and_keeping_a_term(tagger):
    memo = "Will Turner will meet Acme Corp in Paris. will turner says so."
    hidden = text.protect(KEY, memo, "Who is Turner?", terms=["!Paris"])
    assert re.fullmatch(r"(\w+ \w+) will meet \w+ \w+ in Paris\. \1 says so\.", hidden.text)
    assert not re.search("Turner|Acme", hidden.text + hidden.question)


@pytest.mark.slow
def test_marked_values(tagger):
    if not (path := ROOT.parent / "shared/data/pii-sample.json.gz").exists():
        pytest.skip(f"needs {path.name}")
    records, whole = json.loads(gzip.decompress(path.read_bytes())), []
    found = detect([record["full_text"] for record in records], TAGGER, lambda _: None)
    for record, spans in zip(records, found, strict=True):
        texts = [record["full_text"], ""]
        sent = protect_found(KEY, texts, [spans, []], Rules([], []), TAGGER).text
        marked = [span for span in record["spans"] if len(span["entity_value"]) >= 6]
        whole += [span["entity_type"] if span["entity_value"] in sent else "" for span in marked]
    assert np.mean(list(map(bool, whole))) < 0.03
    assert not {"CREDIT_CARD", "IBAN_CODE", "EMAIL_ADDRESS"} & set(whole)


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


def test_numbers_are_found_in_a_table_and_against_letters():
    line = "Ann,42,4111111111111111,94110,4155550132 acct_48213377 卡号5500000000000004 PIN 4921"
    left = spliced(line, spans := merged(find_patterns(line)), ["#"] * len(spans))
    assert re.findall(r"\d+", left) == ["42"]


def test_a_terms_other_spellings_are_hidden_and_an_idle_rule_is_named(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dpjax"), "handlers", [caplog.handler])
    terms = ["O'Brien", "Person:Wei Li", "Project Falcon", "/zed/i"]
    hidden = hide("O’Brien and Ms Li. **Project** **Falcon**, Zed.", terms=terms)
    assert not re.search(r"Brien|\bLi\b|Falcon|Zed", hidden.text)
    assert "'Wei Li' matches nothing" in caplog.text


def test_dates_stay_apart_and_come_back_from_a_part():
    hidden = hide("From 1/12/2024 to 11/2/2024.", terms=[r"date: /[\d/]{9}/"])
    month, day, year = re.findall(r"\w+", hidden.stand_ins[1])
    assert {hidden.restore(each) for each in (year, f"{day} {month} {year}")} == {"11/2/2024"}
    assert hidden.restore(hidden.stand_ins[0]) == "1/12/2024"


def test_stand_ins_do_not_depend_on_the_rest_of_the_text():
    (made,) = hide("Born 1961.", terms=["year: 1961"]).stand_ins
    assert hide(f"Born 1961. Paid ${made}.", terms=["year: 1961"]).stand_ins == [made]


def test_a_term_is_found_across_a_lines_end():
    rules = read_rules(["Operation Bluefin", "Smith-Jones"])
    written = "Operation Blue-\nfin, Smith-\nJones and Operation Blue fin"
    found = [written[span.start : span.end] for span in rules.found(written)]
    assert found == ["Operation Blue-\nfin", "Smith-\nJones"]
