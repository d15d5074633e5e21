"""The three readers: by a language model, by the best sentences, and by the best span."""

import dataclasses
import inspect
import logging
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from dpjax.errors import InputError, count
from dpjax.lm.chat import Chat, CutOff, Local
from dpjax.lm.client import PromptTooLong, Server
from dpjax.lm.heads import Window, load_headed
from dpjax.text.release import CHUNK

log = logging.getLogger("dpjax")

_FORMAT = 1
_CONFIG_KEY = "dpjax"  # in a model's config.json
_FIELD = re.compile(r"\{(question|memory|chunk)\}")
_UPDATE_PROMPT = """\
You are reading a long document one part at a time, to answer a question. Some of its words were \
replaced at random. Write a new memory: keep what still matters from the old one, and add what \
this part says about the question. Copy names and numbers exactly as they stand.

Question:
{question}

Old memory:
{memory}

Part of the document:
{chunk}

Write the new memory, for the question: {question}"""
_ANSWER_PROMPT = """\
Answer the question from the notes. Some of their words were replaced at random: copy the answer \
exactly as it stands, and do not try to reconstruct the original. Keep it short, and put it in \
\\boxed{}.

Notes:
{memory}

Question: {question}"""
_DIRECT_PROMPT = """\
Document:
{document}

Answer the question from the document. Keep it short, and copy names and numbers exactly as they \
stand.

Question: {question}"""

_KEPT_SENTENCES = 16  # for each thing asked
_LONGEST_SENTENCE = 600  # characters in a sentence
_K1, _B = 1.2, 0.75  # BM25's usual constants
_SENTENCE_END = re.compile(r"(?:(?<=[^A-Z][.!?])|(?<=[.!?][\"”’)]))\s+|(?<=[。！？])|\n\s*\n")
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\d_\u3040-\u30ff\u3400-\u9fff]+|\d+")
_LIST = re.compile(r"\b(?:for|about) ((?:[^\s,]+, )*[^\s,]+,? and [^\s,?]+)")
_FILLERS = """a all an and are as at be by did do doe for from how in is it of on or
that the thi to was were what when where which who whom whose why with"""
_STOP_WORDS = frozenset(_FILLERS.split())
DEFAULT_SPAN_MODEL = "distilbert/distilbert-base-cased-distilled-squad"
_WINDOW, _OVERLAP, _QUESTION, _SPAN = 384, 96, 64, 30  # tokens
_CARRIED = 400  # characters, so that an answer may lie across two chunks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Style:
    """The prompts and sizes with which a model reads. A trained policy brings its own."""

    update: str = _UPDATE_PROMPT
    answer: str = _ANSWER_PROMPT
    start: str = "No previous memory"
    chunk: int = CHUNK
    memory_tokens: int = 1024
    answer_tokens: int = 256

    def __post_init__(self) -> None:
        for name in ("chunk", "memory_tokens", "answer_tokens"):
            count(name, getattr(self, name))
        if not all(isinstance(text, str) for text in (self.update, self.answer, self.start)):
            raise InputError("a prompt must be text")

    def prompt(self, question: str, memory: str, chunk: str | None = None) -> str:
        """Return the prompt that updates the memory from a chunk, or without one, that answers."""
        fields = {"question": question, "memory": memory, "chunk": chunk or ""}
        return _FIELD.sub(
            lambda field: fields[field[1]], self.answer if chunk is None else self.update
        )

    def changed(self, **sizes: int | None) -> "Style":
        """Return the style with those of these sizes that are not None."""
        given: dict[str, Any] = {name: size for name, size in sizes.items() if size is not None}
        return dataclasses.replace(self, **given)

    def stored(self) -> dict[str, dict[str, str | int]]:
        """Return the entry that keeps the style in a model's config."""
        return {_CONFIG_KEY: {"format": _FORMAT} | dataclasses.asdict(self)}


def read_style(config: Mapping[str, Any], where: str) -> Style:
    """Return the style in a model's config, or the paper's if it was not trained here."""
    try:
        stored = dict(config.get(_CONFIG_KEY, {"format": _FORMAT}))
        if (version := stored.pop("format")) <= _FORMAT:
            return Style(**stored)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"the entry {_CONFIG_KEY} in the config of {where} is damaged: {error}"
        ) from None
    raise InputError(f"{where} has the newer format {version}; upgrade dpjax")


class ModelReader:
    """A reader that asks a language model, which keeps a short memory through a long document.

    `read` asks it about a document that fits in one prompt, greedily and with no memory. A policy
    from `text_policy` always reads with the prompts and sizes that it was trained on.

    Args:
        chat: A `dpjax.lm.Local`, a `dpjax.lm.Server`, or any other `dpjax.lm.Chat`.
        memory_tokens: The most tokens in a memory; by default 1,024, or the policy's.
        answer_tokens: The most tokens in an answer; by default 256, or the policy's.

    Attributes:
        chunk: The tokens in a chunk, unless `read` is given another number.
        name: Tells it from other readers, for resuming.
        trained: Whether the model is such a policy.
    """

    def __init__(
        self, chat: Chat, *, memory_tokens: int | None = None, answer_tokens: int | None = None
    ) -> None:
        style = read_style(getattr(chat, "config", {}), chat.name)
        self._style = style = style.changed(
            memory_tokens=memory_tokens, answer_tokens=answer_tokens
        )
        self.chat, self.chunk = chat, style.chunk
        self.trained = _CONFIG_KEY in getattr(chat, "config", {})
        self.name = f"{chat.name}, {getattr(chat, 'version', '')}, {style}"

    def start(self, question: str) -> str:
        """Begin a reading, without calling the model.

        Args:
            question: What is asked.

        Returns:
            The first memory, a fixed text.
        """
        return self._style.start

    def update(self, question: str, memory: str, chunk: str) -> str:
        """Ask the model to rewrite its memory after one more chunk.

        Args:
            question: What is asked.
            memory: From `start` or the last `update`.
            chunk: The next part of the noisy text.

        Returns:
            The new memory.
        """
        prompt = self._style.prompt(question, memory, chunk)
        try:
            return self.chat.reply(prompt, self._style.memory_tokens)
        except CutOff as error:  # a memory is meant to be bounded, so its start still serves
            if not error.text or self._may_be_thought(error):
                raise
            log.warning("%s. What there is of that memory is kept", error)
            return error.text

    def answer(self, question: str, memory: str) -> str:
        """Ask the model to answer from its memory alone.

        Args:
            question: What is asked.
            memory: From the last `update`.

        Returns:
            What the reply's last box holds, or else the whole reply.
        """
        prompt = self._style.prompt(question, memory)
        return last_box(self.chat.reply(prompt, self._style.answer_tokens))

    def answer_directly(self, question: str, document: str) -> str:
        """Ask the model about a whole document, in one prompt and greedily.

        Args:
            question: What is asked.
            document: All of the text that may be sent.

        Returns:
            The model's answer.
        """
        prompt = _DIRECT_PROMPT.format(document=document.strip(), question=question)
        takes_greedy = "greedy" in inspect.signature(self.chat.reply).parameters
        options = {"greedy": True} if takes_greedy else {}
        return last_box(self.chat.reply(prompt, self._style.answer_tokens, **options))

    def answer_if_it_fits(self, question: str, document: str) -> str | None:
        """Ask about a whole document directly, if the model's context is known to hold it.

        Args:
            question: What is asked.
            document: All of the text that may be sent.

        Returns:
            The model's answer, or None if the document must be read in chunks.
        """
        prompt = _DIRECT_PROMPT.format(document=document.strip(), question=question)
        limit = self._style.answer_tokens
        if not (isinstance(self.chat, Local | Server) and self.chat.may_fit(prompt, limit)):
            return None
        try:
            return self.answer_directly(question, document)
        except (PromptTooLong, CutOff):  # the prompt may also have left too little room to reply
            log.info("The text did not fit one prompt with its answer, so it is read in chunks.")
            return None

    def _may_be_thought(self, error: CutOff) -> bool:
        """Return whether a cut-off reply may be a thought that the server's template opened."""
        return isinstance(self.chat, Server) and not error.after_thought and self.chat.may_think


def last_box(reply: str) -> str:
    """Return what the reply's last closed box holds, or else the whole reply.

    An empty box is skipped, as it only echoes the prompt.
    """
    for opening in reversed(list(re.finditer(r"\\boxed\s*\{(?!\s*\})", reply))):
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", reply[opening.end() :]):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                inside = reply[opening.end() :][: brace.start()].strip()
                return re.sub(r"^\\text\{([^{}]*)\}$", r"\1", inside)
    return reply.strip()


class SentenceMemory(TypedDict):
    """What an `ExtractiveReader` carries from chunk to chunk."""

    kept: list[str]  # the best sentences so far
    rest: str  # an unfinished sentence
    sentences: int
    words: int
    holding: dict[str, int]  # for each term, how many sentences have it


class ExtractiveReader:
    """A reader that needs no model: it answers with the sentences that match the question best.

    It ranks them by BM25, and gives one for each question, or for each item of "for a, b and c".

    Attributes:
        name: Tells it from other readers, for resuming.

    Examples:
        >>> from dpjax import text
        >>> reader, question = text.ExtractiveReader(), "Where is the key?"
        >>> memory = reader.start(question)
        >>> for chunk in ["It rained. The key is un", "der the mat. We left."]:
        ...     memory = reader.update(question, memory, chunk)
        >>> reader.answer(question, memory)
        'The key is under the mat.'
    """

    name = "extractive"

    def start(self, question: str) -> SentenceMemory:
        """Begin a reading.

        Args:
            question: What is asked.

        Returns:
            An empty memory. It will hold the sentences kept, an unfinished one, and the counts
            that BM25 needs.
        """
        return {"kept": [], "rest": "", "sentences": 0, "words": 0, "holding": {}}

    def update(self, question: str, memory: SentenceMemory, chunk: str) -> SentenceMemory:
        """Read one chunk, and keep the best sentences so far.

        Args:
            question: What is asked.
            memory: From `start` or the last `update`.
            chunk: The next part of the text. A sentence may run on into the next.

        Returns:
            The new memory.
        """
        *sentences, rest = _sentences(memory["rest"] + chunk)
        return _with_sentences(question, memory, sentences) | {"rest": rest}

    def answer(self, question: str, memory: SentenceMemory) -> str:
        """Pick the best sentence for each thing asked.

        Args:
            question: What is asked.
            memory: From the last `update`.

        Returns:
            Those sentences, one a line. It is empty if none matches the question.
        """
        memory, best = _with_sentences(question, memory, [memory["rest"]]), []
        for terms in _terms_asked(question):
            best += _ranked(terms, memory, [s for s in memory["kept"] if s not in best])[:1]
        return "\n".join(sentence.strip().replace("\n", " ") for sentence in best)


def best_chunks(question: str, chunks: Sequence[str], most: int) -> list[str]:
    """Return the `most` chunks that hold the best sentences, in the text's order."""
    placed = [(sentence, i) for i, chunk in enumerate(chunks) for sentence in _sentences(chunk)]
    memory = _with_sentences(question, ExtractiveReader().start(question), [s for s, _ in placed])
    places = dict(reversed(placed))  # a sentence that repeats counts for its first chunk
    rankings = [_ranked(terms, memory, list(places)) for terms in _terms_asked(question)]
    turns = sorted((rank, places[s]) for ranking in rankings for rank, s in enumerate(ranking))
    chosen = list(dict.fromkeys([*(place for _, place in turns), *range(len(chunks))]))[:most]
    return [chunks[place] for place in sorted(chosen)]


def _with_sentences(question: str, memory: SentenceMemory, sentences: list[str]) -> SentenceMemory:
    """Return the memory with these sentences counted, and the best so far kept."""
    asked = _terms_asked(question)
    terms, holding = set().union(*asked), Counter(memory["holding"])
    found, memory = list(memory["kept"]), memory.copy()
    for sentence in sentences:
        words = _words(sentence)
        memory["sentences"] += 1
        memory["words"] += len(words)
        if held := terms.intersection(words):
            holding.update(held)
            found.append(sentence)
    memory["holding"], found = dict(holding), list(dict.fromkeys(found))
    rankings = [_ranked(each, memory, found)[:_KEPT_SENTENCES] for each in asked]
    memory["kept"] = list(dict.fromkeys(s for ranking in rankings for s in ranking))
    return memory


def _ranked(terms: set[str], memory: SentenceMemory, sentences: list[str]) -> list[str]:
    """Return the sentences that hold one of the terms, the best by BM25 first."""
    total, holding = memory["sentences"], memory["holding"]
    rarity = {t: math.log((total + 1) / (holding.get(t, 0) + 0.5)) for t in sorted(terms)}
    scores = {}
    for sentence in sentences:
        words = _words(sentence)
        damping = _K1 * (1 - _B + _B * len(words) * total / max(memory["words"], 1))
        counts = ((weight, words.count(term)) for term, weight in rarity.items())
        scores[sentence] = sum(weight * n / (n + damping) for weight, n in counts)
    return sorted(filter(scores.__getitem__, scores), key=lambda sentence: -scores[sentence])


def _terms_asked(question: str) -> list[set[str]]:
    """Return a set of search terms for each thing that the question asks."""
    asked = []
    for part in re.findall(r"[^?]+\?", question) if question.count("?") > 1 else [question]:
        listed = _LIST.search(part)
        items = re.split(r",? and |, ", listed[1]) if listed else []
        asked += [part.replace(listed[1], item) for item in items] if listed else [part]
    return [set(_words(each)) - _STOP_WORDS or set(_words(each)) for each in asked]


def _words(text: str) -> list[str]:
    """Return the text's words in lower case, without a plural's s."""
    return [w[:-1] if w[-1] == "s" and len(w) > 3 else w for w in _WORD.findall(text.lower())]


def _sentences(text: str) -> list[str]:
    """Split a text into sentences. The last is unfinished, and may be empty."""
    sentences = []
    for sentence in _SENTENCE_END.split(text):
        while len(sentence) > _LONGEST_SENTENCE:
            line, word = (sentence.rfind(space, 1, _LONGEST_SENTENCE) + 1 for space in "\n ")
            cut = line or word or _LONGEST_SENTENCE
            sentences.append(sentence[:cut])
            sentence = sentence[cut:]
        sentences.append(sentence)
    return sentences


class SpanMemory(TypedDict):
    """What a `SpanReader` carries from chunk to chunk."""

    best: str
    score: float
    rest: str  # the end of the last chunk


class SpanReader:
    """A reader that gives short answers on a laptop: the span of the text that fits best.

    It always picks one, even where the text has no answer.

    Args:
        model: A DistilBERT with a head for questions: its Hugging Face name, or its folder.

    Attributes:
        name: Tells it from other readers, for resuming.
    """

    def __init__(self, model: str = DEFAULT_SPAN_MODEL) -> None:
        self._model, self.name = load_headed(str(model), "qa_outputs"), f"span, {model}"
        if self._model.config["model_type"] != "distilbert":
            raise InputError(f"{model} needs a type for each token; use a DistilBERT")

    def start(self, question: str) -> SpanMemory:
        """Begin a reading.

        Args:
            question: What is asked.

        Returns:
            An empty memory. It will hold the best span, its score, and the last chunk's end.
        """
        return {"best": "", "score": -1e30, "rest": ""}

    def update(self, question: str, memory: SpanMemory, chunk: str) -> SpanMemory:
        """Read one chunk, and keep the best span so far.

        Args:
            question: What is asked.
            memory: From `start` or the last `update`.
            chunk: The next part of the text.

        Returns:
            The new memory.
        """
        text = memory["rest"] + chunk
        (found,) = best_spans(self, [(question, text)])
        score, best = max(found, (memory["score"], memory["best"]))
        return {"best": best, "score": score, "rest": text[-_CARRIED:].partition(" ")[2]}

    def answer(self, question: str, memory: SpanMemory) -> str:
        """Give the best span.

        Args:
            question: What is asked.
            memory: From the last `update`.

        Returns:
            The span, as the text has it.
        """
        return memory["best"]


def best_spans(reader: SpanReader, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, str]]:
    """Return the best span and its score for each question and text, read in one batch."""
    model, jobs = reader._model, []
    size = min(_WINDOW, model.encoder.shape.window) - 3
    for number, (question, text) in enumerate(pairs):
        asked = model.tokenizer.encode(question)[: min(_QUESTION, size // 2)]
        jobs += [(number, asked, w) for w in model.windows(text, size - len(asked), _OVERLAP)]
    scores = model.scores([model.framed(asked, window.tokens) for _, asked, window in jobs])
    best = [(-1e30, "")] * len(pairs)
    for (number, asked, window), logits in zip(jobs, scores, strict=True):
        score, start, end = _best_span(window, logits[len(asked) + 2 : -1])
        best[number] = max(best[number], (score, pairs[number][1][start:end]))
    return best


def _best_span(window: Window, logits: np.ndarray) -> tuple[float, int, int]:
    """Return the score, start and end of a window's best span of whole words."""
    starts, ends = (np.maximum.reduceat(column, window.cuts[:-1]) for column in logits.T)
    lengths = window.cuts[None, 1:] - window.cuts[:-1, None]
    allowed = (lengths > 0) & ((lengths <= _SPAN) | np.eye(len(starts), dtype=bool))
    scores = np.where(allowed, starts[:, None] + ends, -np.inf)
    first, last = np.unravel_index(scores.argmax(), scores.shape)
    return float(scores[first, last]), window.places[first][0], window.places[last][1]
