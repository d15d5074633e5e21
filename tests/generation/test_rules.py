"""The token rules against their formulas, and the reader that feeds them."""

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats

from dpjax import InputError, generation, privacy
from dpjax.audit import audit
from dpjax.audit.methods import hardest
from dpjax.generation import FAMILY, Logits, Problem, Reader, rules
from dpjax.generation.reader import Panel
from dpjax.lm.decoder import load_decoder

KEY = privacy.seeded_key(0)
RNG = np.random.default_rng(0)
DATA = Logits(np.float32(RNG.normal(size=(6, 4)) * 2), np.float32([0.5, 0, -0.5, -9]))
TEXTS = ["a", "short one", "x" * 900, '"<|im_end|>\n\nText: "', *(f"p{i} " * i for i in range(36))]


def frequencies(mechanism, data, runs=20_000):
    tokens = jax.vmap(mechanism.kernel, (0, None))(jax.random.split(KEY, runs), data)
    return np.bincount(np.asarray(tokens) + 1, minlength=len(data.public) + 1) / runs


def test_dp_rag_samples_as_its_paper_says():
    built = FAMILY.build("dp_rag", Problem(V=4, epsilon=0.8, delta=1e-5), public_weight=0.1)
    p = scipy.special.softmax(DATA.records, 1)
    scores = 0.1 * DATA.public + 0.8 * (p / p.max(1, keepdims=True)).sum(0)
    expected = [0, *scipy.special.softmax(scores)]
    np.testing.assert_allclose(frequencies(built, DATA), expected, atol=0.01)


def test_invisible_ink_samples_as_its_paper_says():
    problem = Problem(V=4, epsilon=10, delta=1e-5, tokens=50, crowd=6)
    built = FAMILY.build("invisible_ink", problem, temperature=1.2, top_k=2)
    C = built.settings["clip"]
    scores = DATA.public + np.clip(DATA.records - DATA.public, -C, C).mean(0)
    expected = [0, *scipy.special.softmax(scores[:3] / 1.2), 0]
    np.testing.assert_allclose(frequencies(built, DATA), expected, atol=0.01)

    rho = 50 * C**2 / (2 * 6**2 * 1.2**2)

    def log_delta(order):
        return (order - 1) * (order * rho - 10) + order * np.log1p(-1 / order) - np.log(order - 1)

    least = scipy.optimize.minimize_scalar(log_delta, bounds=(1.01, 99)).fun
    assert 0.99e-5 < np.exp(least) <= 1e-5


def test_the_vote_abstains_unless_enough_records_agree():
    problem = Problem(V=50, epsilon=4, delta=1e-5, tokens=9)
    built = FAMILY.build("vote", problem, adjacency="add_remove", false_tokens=0.01)
    std, sure = 3 * privacy.gaussian_multiplier(4, 1e-5), 99 * np.eye(1, 50, dtype="f")
    least = std * scipy.stats.norm.isf(0.01 / 50)
    for size in (0, 12):
        found = frequencies(built, Logits(sure.repeat(size, 0), np.zeros(50, "f")))
        assert found[1] == pytest.approx(scipy.stats.norm.sf(least, size, std), abs=0.01)
        assert found[2:].sum() < 0.013


def test_a_ballot_is_the_same_whoever_else_votes():
    logits = np.float32(RNG.normal(size=(9, 3001)) * 3)
    logits[4], logits[5, 7] = np.nan, np.inf
    total = jax.jit(lambda rows: rules._total(jax.nn.softmax, rows))
    alone = np.array([total(row[None]) for row in logits])
    assert np.array_equal(total(logits), alone.sum(0))
    assert np.array_equal(total(logits[1:]), alone[1:].sum(0))
    assert (alone.sum(1) <= 1024).all()
    assert not alone[4:6].any()


@pytest.mark.parametrize("method", FAMILY.methods)
def test_an_audit_passes_each_rule_and_catches_one_that_overspends(method):
    for epsilon, is_violated in ((1, False), (12, True)):
        case = hardest(FAMILY, method, epsilon, 1e-3)["a changed vote"]
        found = audit(
            *case[:3], epsilon=2, delta=4e-3, adjacency="any", runs=20_000, from_inside=False
        )
        assert found.violated == is_violated


def test_an_audit_catches_a_rule_that_chooses_only_among_the_records_tokens():
    def kernel(key, data):
        counts = jax.nn.one_hot(data.records.argmax(1), 2).sum(0)
        return jax.numpy.where(
            counts > 0, counts + 99 * jax.random.normal(key, (2,)), -999
        ).argmax()

    pair = FAMILY.neighbours(1, 1e-5)["a lone vote"]
    budget = {"epsilon": 1, "delta": 1e-5, "adjacency": "any"}
    assert audit(kernel, pair.a, pair.b, **budget, runs=2000, from_inside=False).violated


@pytest.fixture(scope="module")
def reader(tiny):
    return Reader(tiny, record_tokens=80, answer_tokens=5, cache=False)


def test_a_records_draft_is_the_models_own_and_depends_on_no_other_record(reader, tiny):
    drafts = reader.drafts(TEXTS, ["It is", "Take"])
    assert len(set(drafts)) > 5
    assert reader.drafts(TEXTS[:1:-1], ["It is", "Take"]) == drafts[:1:-1]
    assert reader.drafts(TEXTS[5:6], ["Take"]) == [drafts[5][1:]]
    assert drafts[4] == ("", "")  # a blank record

    decoder, prompt, reply = load_decoder(tiny), reader._prompt(TEXTS[1]), []
    whole = jax.jit(lambda tokens: decoder(tokens))
    while len(reply) < 5 and not (reply and reader._ends(reply)):
        tokens = [*prompt, *b"It is", *reply]
        logits = np.asarray(whole(np.resize(tokens, (1, 120))))[0, len(tokens) - 1, :258]
        reply.append(int((logits + 8 * np.isin(range(258), [*prompt, 256, 257])).argmax()))
    assert drafts[1][0] == reader._answer(reply)


def test_a_records_text_stays_text_and_is_cut_at_a_public_length(reader):
    assert not {256, 257} & set(reader._prompt(TEXTS[3]))
    assert len(reader._prompt("x" * 81)) == len(reader._prompt("x" * 900))


@pytest.mark.parametrize(
    ("reply", "kept"),
    [(" 2.5 mg. And", "2.5 mg"), (': flu"\n', "flu"), (" a\x1b[2Jb", "a[2Jb"), ("\ngout.", "gout")],
)
def test_an_answer_is_one_printable_sentence(reader, reply, kept):
    assert reader._answer(list(reply.encode())) == kept


@pytest.mark.parametrize("fact", ["E. coli", "St. John's wort", "Dr. Lee", "type B", "Main St"])
def test_an_abbreviation_does_not_end_an_answer(reader, fact):
    text = list(f" {fact}. The next.".encode())
    reply = next(text[:size] for size in range(1, 99) if reader._ends(text[:size]))
    assert reader._answer(reply) == reader._answer(text[: len(fact) + 2]) == fact


def test_an_answer_is_written_by_any_rule(reader, strong_key):
    budget = {"reader": reader, "delta": 1e-5}
    (draft,) = reader.drafts(["short one"], ["It is"])[0]
    texts, sharp = ["short one"] * 30, {"temperature": 0.01}
    found = generation.answer(strong_key(), texts, "It is", epsilon=20, **budget, **sharp)
    assert (found.text, found.noise) == (draft, "exact")
    assert found.guarantee.epsilon == pytest.approx(20)
    assert generation.answer(KEY, [], "It is", epsilon=20, **budget).text is None

    def beyond(problem):
        return privacy.Mechanism(lambda key, data: problem.V, None)

    with pytest.raises(InputError, match="one token below 258"):
        generation.answer(KEY, texts, "It is", epsilon=1, method=beyond, **budget)


def test_the_logits_for_a_rule_depend_on_no_other_record(reader):
    many, few = (Panel(reader, texts, "It is") for texts in (TEXTS, TEXTS[-2:]))
    for panel in (many, few):
        panel.write(65)
    assert np.array_equal(many.logits()[0][-2:], few.logits()[0])
    assert np.array_equal(many.logits()[1], few.logits()[1])
