"""Stand-ins for a document's names and numbers, with the tagger and by rules alone."""

from benchmarks.measure import Case, Work, fixed_key
from benchmarks.text import haystack
from dpjax import text


def document(L: int) -> str:
    return text.load_vocabulary().tokenizer.decode(haystack(L + 1000).tokens[:L].tolist())


def tagged(L: int) -> Work:
    from dpjax.lm.heads import load_headed
    from dpjax.text.redaction.names import TAGGER

    clean, tagger = document(L), load_headed(TAGGER, "classifier")
    shape, pieces = tagger.encoder.shape, sum(len(tagger.pieces(word)) for word in clean.split())
    per_piece = 2 * shape.layers * shape.width * (4 * shape.width + 2 * shape.hidden + 2 * 256)
    return Work(
        lambda: text.protect(fixed_key(), clean).text,
        flops=pieces * per_piece,
        warm_up=lambda: text.protect(fixed_key(), clean[:5000]).text,
    )


def by_rules(L: int) -> Work:
    clean, terms = document(L), [r"/\b\d{4}\b/", r"person: /\b[A-Z][a-z]+ [A-Z][a-z]+\b/"]
    return Work(lambda: text.protect(fixed_key(), clean, terms=terms, tagger=None).text)


CASES = {
    "protect": Case("Stand-ins in {} tokens, found by the tagger", 1000, tagged),
    "protect_rules": Case("Stand-ins in {} tokens, found by two rules", 20_000, by_rules),
}
