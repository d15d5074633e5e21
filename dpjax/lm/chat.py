"""What a reader needs of a language model, and a model that runs in this process."""

import datetime
import functools
import hashlib
import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import numpy as np

from dpjax.errors import InputError, count
from dpjax.io.cache import file_states, top_files
from dpjax.lm.hub import DEFAULT_MODEL, Files, ModelError
from dpjax.lm.shapes import read_shape
from dpjax.lm.tokenizer import Tokenizer
from dpjax.privacy import seeded_key

if TYPE_CHECKING:
    from dpjax.lm.decoder import Decoder

log = logging.getLogger("dpjax")

TEMPERATURE, TOP_P = 0.7, 0.95  # of arXiv 2610.13132
THOUGHT = ("<think>", "</think>")
_MESSAGE = "the-message-goes-here"
_ATTEMPTS = 3


class CutOff(ModelError):
    """A reply ran into its limit of tokens.

    Attributes:
        text: What there is of the reply, without any thought that was marked as one.
        after_thought: Whether a thought was marked. If not, `text` may itself be an unfinished
            thought, since a chat template can open one without the reply showing it.
    """

    def __init__(self, message: str, text: str = "", *, after_thought: bool = False) -> None:
        super().__init__(message)
        self.text, self.after_thought = text, after_thought


class Chat(Protocol):
    """What a `ModelReader` needs of a language model.

    If its `reply` also takes `greedy`, that is true when a document is asked about directly.

    Attributes:
        name: Tells it from other models, for resuming.

    Examples:
        Any object with a name and `reply` will do.

        >>> from dpjax import text
        >>> class Fixed:
        ...     name = "fixed"
        ...
        ...     def reply(self, prompt, max_tokens):
        ...         return "Paris"
        >>> text.ModelReader(Fixed()).answer("Which city?", memory="She lives in Paris.")
        'Paris'
    """

    name: str

    def reply(self, prompt: str, max_tokens: int) -> str:
        """Answer one user message.

        Args:
            prompt: The message.
            max_tokens: The most tokens in the answer.

        Returns:
            The answer, which is never empty.
        """


def without_thought(reply: str) -> str:
    """Return the reply without its thought, which may lack its opening or closing mark."""
    return reply.rpartition(THOUGHT[1])[2].partition(THOUGHT[0])[0].strip()


@functools.cache
def warn_still_thinking(name: str) -> None:
    """Warn, once for each model, that it ignored the request not to think."""
    log.warning("%s still thinks, though it was asked not to; its thought is left out", name)


def seed_of(prompt: str, attempt: int) -> int:
    """Return a seed that depends only on the prompt and attempt, so a reading can be repeated."""
    digest = hashlib.sha256(f"{attempt} {prompt}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:4]) >> 1


class Local:
    """A Llama, Qwen or Gemma 3 language model that runs in this process. Weights load at first use.

    They keep their dtype, and all else is float32. An accelerator rounds a product's inputs, a
    recent NVIDIA GPU to TF32 and a TPU to bfloat16, unless JAX_DEFAULT_MATMUL_PRECISION=highest.

    Args:
        name: Its Hugging Face name, or its folder. It must have a chat template.
        thinking: If false, ask a model that thinks before it answers not to.

    Attributes:
        config: The contents of its `config.json`.
        window: The most tokens in its context.
        tokenizer: Turns text into tokens, and back.
    """

    def __init__(
        self, name: str | os.PathLike[str] = DEFAULT_MODEL, *, thinking: bool = True
    ) -> None:
        files = Files.of(name)
        self.name, self.thinking = files.name, thinking
        self.config = files.json("config.json")
        self.window = read_shape(self.config, files.name).window
        self.version = file_states(top_files(Path(files.name).expanduser()))  # of a folder
        self.tokenizer = Tokenizer(files)
        before, after = _render_template(files, thinking)
        self._opens_a_thought = after.rstrip().endswith(THOUGHT[0])
        if self._opens_a_thought and not thinking:  # the template has no switch
            after, self._opens_a_thought = f"{after}\n{THOUGHT[1]}\n\n", False
        self._before, self._after = (
            self.tokenizer.encode(part, trusted=True) for part in (before, after)
        )
        marks = {mark: self.tokenizer.encode(mark, trusted=True) for mark in THOUGHT}
        self._thought_marks = {int(ids[0]): mark for mark, ids in marks.items() if len(ids) == 1}
        self.stop = set(self.tokenizer.special) - self._thought_marks.keys()
        for config in (self.config, files.json("generation_config.json", optional=True)):
            if (ends := config.get("eos_token_id")) is not None:
                self.stop.update(np.ravel(ends).tolist())

    @functools.cached_property
    def decoder(self) -> "Decoder":
        """The Flax model, whose weights are loaded when it is first asked for."""
        from dpjax.lm.decoder import load_decoder  # Flax is slow to import

        return load_decoder(self.name)

    def tokens(self, prompt: str) -> np.ndarray:
        """Encode one user message inside the model's chat template.

        The template and the message are encoded apart, so that the message stays text and cannot
        spell a special token.

        Args:
            prompt: The message.

        Returns:
            The tokens that the model continues from, (length,).
        """
        return np.concatenate([self._before, self.tokenizer.encode(prompt), self._after])

    def may_fit(self, prompt: str, max_tokens: int) -> bool:
        """Return whether the model's context holds a message and its answer.

        Args:
            prompt: The message.
            max_tokens: The most tokens in the answer.

        Returns:
            True if both fit, with the chat template.
        """
        return len(self.tokens(prompt)) + max_tokens <= self.window

    def reply(self, prompt: str, max_tokens: int, *, greedy: bool = False) -> str:
        """Generate an answer to one user message.

        The seed comes from the prompt, so a reading can be repeated.

        Args:
            prompt: The message.
            max_tokens: The most tokens in the answer.
            greedy: Take the likeliest token at each step, in place of sampling.

        Returns:
            The answer, which is never empty. The model's thought is left out.

        Raises:
            ModelError: If the replies are empty, or the model is still thinking at its limit.
        """
        from dpjax.lm.generate import generate  # Flax is slow to import

        for attempt in range(1 if greedy else _ATTEMPTS):
            (tokens,) = generate(
                seeded_key(seed_of(prompt, attempt)),
                self.decoder,
                [self.tokens(prompt)],
                max_tokens,
                temperature=0 if greedy else TEMPERATURE,
                top_p=TOP_P,
                stop=self.stop,
            )
            reply = self._decode(tokens)
            if THOUGHT[0] in reply and not self.thinking:
                warn_still_thinking(self.name)
            if text := without_thought(reply):
                return text
            if len(tokens) == max_tokens and THOUGHT[0] in reply:
                raise CutOff(
                    f"{self.name} was still thinking at {max_tokens} tokens; allow more answer or "
                    "memory tokens, or turn its thinking off"
                )
        raise ModelError(f"{self.name} gave an empty reply")

    def replies(self, prompts: Sequence[str], max_tokens: int) -> list[str]:
        """Answer many short messages side by side, taking the likeliest token at each step.

        Args:
            prompts: The messages.
            max_tokens: The most tokens in an answer.

        Returns:
            Each message's answer, without the model's thought. It may be empty or cut short.
        """
        from dpjax.lm import batch, lanes  # Flax is slow to import

        encoded, limit = self._encode_all(prompts), count("max_tokens", max_tokens)
        side_by_side = lanes.Lanes(self.decoder, max(map(len, encoded)) + limit)
        found = dict(
            batch.complete(side_by_side, encoded, [[]], limit, lambda x: x[-1] in self.stop)
        )
        kept = ([t for t in found[i][0] if t not in self.stop] for i in range(len(encoded)))
        return [without_thought(self._decode(tokens)) for tokens in kept]

    def log_probs(self, prompts: Sequence[str], answers: Sequence[str]) -> np.ndarray:
        """Score many short messages' answers side by side.

        Args:
            prompts: The messages.
            answers: One for each message.

        Returns:
            For each, the log of the chance that the model's reply starts with the answer's tokens.
        """
        from dpjax.lm import batch, lanes  # Flax is slow to import

        encoded = self._encode_all(prompts)
        if isinstance(answers, str) or len(answers) != len(encoded):
            raise InputError("answers must be a list with one text for each prompt")
        wanted = [self.tokenizer.encode(answer) for answer in answers]
        side_by_side = lanes.Lanes(self.decoder, max(map(len, encoded)) + max(map(len, wanted)))
        return np.array([each.sum() for each in batch.score(side_by_side, encoded, wanted)])

    def _encode_all(self, prompts: Sequence[str]) -> list[np.ndarray]:
        if isinstance(prompts, str) or not len(prompts):
            raise InputError("prompts must be a list of one text or more")
        return [self.tokens(prompt) for prompt in prompts]

    def _decode(self, tokens: list[int]) -> str:
        """Return a reply's text with the marks of its thought, which the tokenizer would drop."""
        runs = itertools.groupby(tokens, self._thought_marks.get)
        text = "".join(mark or self.tokenizer.decode(list(run)) for mark, run in runs)
        return THOUGHT[0] + text if self._opens_a_thought else text


class _GenerationTag(jinja2.ext.Extension):
    """Accepts and ignores the tag with which transformers marks the assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


def _render_template(files: Files, thinking: bool) -> list[str]:
    """Return the chat template's text before and after a user's message."""
    config = files.json("tokenizer_config.json", optional=True)
    source = config.get("chat_template")
    if isinstance(source, list):
        source = next((each["template"] for each in source if each["name"] == "default"), None)
    if path := files.find("chat_template.jinja"):
        source = path.read_text("utf-8")
    if source is None:
        raise InputError(f"{files.name} has no chat template; use an instruction-tuned model")
    names = {
        k: v["content"] if isinstance(v, dict) else v
        for k, v in config.items()
        if k.endswith("_token")
    }
    if not thinking:
        names["enable_thinking"] = False
    # A template is code from the model's authors.
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.globals |= {
        "strftime_now": datetime.datetime.now().strftime,
        "raise_exception": _raise_exception,
    }
    messages = [{"role": "user", "content": _MESSAGE}]
    try:
        text = sandbox.from_string(source).render(
            messages=messages, add_generation_prompt=True, tools=None, documents=None, **names
        )
    except jinja2.TemplateError as error:
        raise InputError(f"cannot use the chat template of {files.name}: {error}") from None
    if text.count(_MESSAGE) != 1:
        raise InputError(f"the chat template of {files.name} does not hold the message once")
    return text.split(_MESSAGE)
