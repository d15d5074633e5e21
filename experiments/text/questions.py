"""Questions from HotpotQA's, SQuAD's or RULER's files, and the experiment that answers them."""

import dataclasses
import functools
import io
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpjax import sweep, text
from dpjax.errors import InputError
from dpjax.experiments.text import common
from dpjax.experiments.text.common import Example
from dpjax.io.cache import until_edited
from dpjax.io.content import decode, json_values, read_bytes, reading
from dpjax.privacy.secure_keys import numpy_generator

_HUB = ("hotpotqa/hotpot_qa", "distractor/validation-00000-of-00001.parquet")


@dataclasses.dataclass(frozen=True)
class Question:
    """A question, with its answers and its evidence."""

    text: str
    answers: list[list[str]]  # for each thing asked, its right answers
    gold: tuple[str, ...] = ()  # the paragraphs that answer it
    context: str | None = None  # a ready-made one, in their place


@dataclasses.dataclass(frozen=True, eq=False)
class Questions:
    """A file's questions, and all of its paragraphs."""

    questions: list[Question]
    paragraphs: list[str]  # each with its title


Record = Mapping[str, Any]  # as JSON gives it
Parsed = tuple[list[Question], list[str]]  # a record's questions, and its paragraphs


def read_questions(path: Path | None) -> Questions:
    """Read JSON, JSON Lines or Parquet, gzipped or not. Without a file, fetch HotpotQA."""
    return _read(path or _from_hub())


def haystack_example(
    rng: np.random.Generator, source: Questions, question: Question, L: int | None, embeddings: str
) -> Example:
    """Return the gold paragraphs, shuffled among as many others as fit in L tokens.

    Once the others are used up they repeat. A gold paragraph never does.
    """
    vocabulary = text.load_vocabulary(embeddings)
    if question.context is not None or L is None:
        return Example(vocabulary.encode(question.context or ""), question.text, question.answers)
    encode = _encoder(vocabulary)
    chosen, others = list(question.gold), [p for p in source.paragraphs if p not in question.gold]
    if (used := least_length(question, embeddings)) > L:
        raise InputError(f"L={L} is too short for the gold paragraphs of {question.text!r}: {used}")
    for paragraph in _endless(rng, others):
        used += len(encode(_heading(len(chosen)))) + len(encode(paragraph))
        if used > L:
            break
        chosen.append(paragraph)
    shuffled = enumerate(rng.permutation(len(chosen)))
    tokens = np.concatenate(
        [encode(part) for i, j in shuffled for part in (_heading(i), chosen[j])]
    )
    repeats = max((len(chosen) - len(question.gold)) / max(len(others), 1), 1)
    return Example(tokens, question.text, question.answers, repeats)


def least_length(question: Question, embeddings: str) -> int:
    """Return the number of tokens in the gold paragraphs, or in a ready-made context."""
    vocabulary = text.load_vocabulary(embeddings)
    if question.context is not None:
        return len(vocabulary.encode(question.context))
    encode = _encoder(vocabulary)
    return sum(len(encode(_heading(i))) + len(encode(p)) for i, p in enumerate(question.gold))


def _heading(number: int) -> str:
    return f"Document {number + 1}:\n"


def _endless(rng: np.random.Generator, paragraphs: list[str]) -> Iterator[str]:
    """Yield the paragraphs in one random order after another."""
    while paragraphs:
        yield from (paragraphs[i] for i in rng.permutation(len(paragraphs)))


@functools.lru_cache(maxsize=1)
def _encoder(vocabulary: text.Vocabulary) -> Callable[[str], np.ndarray]:
    """Return the vocabulary's encoder, with a cache for the paragraphs that repeat."""
    return functools.cache(vocabulary.encode)


@until_edited
def _read(path: Path) -> Questions:
    """Read a file's questions and paragraphs, naming the first record that has no known form."""
    questions: list[Question] = []
    paragraphs: dict[str, None] = {}
    for number, record in enumerate(_records(path), 1):
        try:
            found, others = _parse(record)
            if not all(question.text.strip() for question in found):
                raise ValueError("a question is empty")
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise InputError(
                f"{path}, record {number}, is not HotpotQA's, SQuAD's or RULER's, and lacks "
                f"context, question and answers ({type(error).__name__}: {error})"
            ) from None
        questions += found
        paragraphs |= dict.fromkeys(others)
    if not questions:
        raise InputError(f"{path} has no question with an answer")
    return Questions(questions, list(paragraphs))


def _records(path: Path) -> list[Record]:
    """Return the file's records, whatever its format."""
    if (content := read_bytes(path)).startswith(b"PAR1"):
        import pyarrow.parquet  # slow to import

        with reading(path, "Parquet"):
            return list(pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist())
    records = []
    for value in json_values(str(path), decode(str(path), content)):
        value = value.get("data", value) if isinstance(value, dict) else value
        records += value if isinstance(value, list) else [value]
    return records


def _parse(record: Record) -> Parsed:
    """Return a record's questions and its paragraphs, by the form that its keys show."""
    if "paragraphs" in record:
        return _from_squad(record)
    if "supporting_facts" in record:
        return _from_hotpotqa(record)
    return _from_context(record) if "context" in record else _from_ruler(record)


def _from_squad(article: Record) -> Parsed:
    """Parse an article of SQuAD, without the questions that have no answer."""
    questions, paragraphs = [], []
    for each in article["paragraphs"]:
        paragraphs.append(_paragraph(article["title"].replace("_", " "), each["context"]))
        for qa in each["qas"]:
            if qa["answers"]:
                questions.append(
                    Question(qa["question"], [_texts(qa["answers"])], (paragraphs[-1],))
                )
    return questions, paragraphs


def _from_hotpotqa(record: Record) -> Parsed:
    """Parse a record of HotpotQA, in its own form or the hub's."""
    context, facts = record["context"], record["supporting_facts"]
    if isinstance(context, dict):  # the hub keeps columns
        context = zip(context["title"], context["sentences"], strict=True)
        facts = zip(facts["title"])
    titled = {title: _paragraph(title, "".join(sentences)) for title, sentences in context}
    titles = list(dict.fromkeys(fact[0] for fact in facts))
    if absent := [title for title in titles if title not in titled]:
        raise ValueError(f"the supporting paragraph {absent[0]!r} is not in its context")
    gold = tuple(titled[title] for title in titles)
    return [Question(record["question"], [_texts(record["answer"])], gold)], list(titled.values())


def _from_context(record: Record) -> Parsed:
    """Parse a question with a ready-made context, or a row of SQuAD's flat form."""
    question = record["input" if "input" in record else "question"].strip()
    answers = record["answers" if "answers" in record else "answer"]
    if "title" not in record or "input" in record:
        return [Question(question, [_texts(answers)], context=record["context"].strip())], []
    paragraph = _paragraph(record["title"].replace("_", " "), record["context"])
    has_answer = answers["text"] if isinstance(answers, dict) else answers != []
    questions = [Question(question, [_texts(answers)], (paragraph,))] if has_answer else []
    return questions, [paragraph]


def _from_ruler(record: Record) -> Parsed:
    """Parse a record of RULER, whose input ends with the question and the start of the answer."""
    before, mark, _ = record["input"].rpartition("?")
    context, question = before.rsplit("\n", 1)
    outputs = _texts(record["outputs"])
    answers = [outputs] if question.startswith("Question:") else [[output] for output in outputs]
    question = question.removeprefix("Question:").strip() + mark
    return [Question(question, answers, context=context)], []


def _paragraph(title: str, body: str) -> str:
    return f"{title}\n{body.strip()}\n\n"


def _texts(answer: object) -> list[str]:
    """Return the right answers, from text, a number, SQuAD's {"text": ...}, or a list of these."""
    if isinstance(answer, dict):
        return _texts(answer["text"])
    if isinstance(answer, list) and (given := [each for each in answer if each is not None]):
        return [text for each in given for text in _texts(each)]
    if isinstance(answer, bool):
        return ["yes" if answer else "no"]
    if isinstance(answer, float) and np.isfinite(answer):
        return [np.format_float_positional(answer, trim="-")]
    if not isinstance(answer, (str, int)) or not str(answer).strip():
        raise ValueError("it has no answer")
    return [str(answer)]


def _from_hub() -> Path:
    """Fetch HotpotQA's validation questions, and return their file."""
    import huggingface_hub  # slow to import

    try:
        return Path(huggingface_hub.hf_hub_download(*_HUB, repo_type="dataset"))
    except Exception:
        raise InputError(f"cannot fetch {_HUB[0]} from Hugging Face; give data=FILE") from None


# Questions from a file, each in a haystack of other paragraphs or in its ready-made context.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(common.Config):
    data: Path | None = None


def prepare(config: Config) -> sweep.Setup:
    """Set up the point. A ready-made context has its own length, so every L is one point."""
    questions = read_questions(config.data).questions
    if all(question.context is not None for question in questions):
        return common.setup(config, L=None)
    if config.L is None:
        raise InputError("these questions need a length: give L")
    return common.setup(config)


def data(key: jax.Array, config: Config) -> list[common.Example]:
    """Draw a trial's examples. The questions come first, so that every L gets the same ones."""
    rng, source = numpy_generator(key), read_questions(config.data)
    drawn = rng.choice(
        len(source.questions), config.examples, config.examples > len(source.questions)
    )
    return [
        haystack_example(rng, source, source.questions[i], config.L, config.embeddings)
        for i in drawn
    ]


experiment = sweep.Experiment(
    config=Config,
    family=text.FAMILY,
    method_key="mechanism",
    prepare=prepare,
    data=data,
    data_keys=("L", "examples", "embeddings", "data"),
    trial=common.trial,
    metrics=common.METRICS,
    jit=False,
)
