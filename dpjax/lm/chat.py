"""What a reader needs of a language model."""

import datetime
import functools
import hashlib
import itertools
import os
from pathlib import Path
from typing import Any, Protocol

import jinja2.ext
import jinja2.sandbox
import numpy as np

from dpjax.errors import InputError
from dpjax.io.cache import file_states, top_files
from dpjax.lm.hub import DEFAULT_MODEL, Files, ModelError
from dpjax.lm.shapes import read_shape
from dpjax.lm.tokenizer import Tokenizer
from dpjax.privacy import seeded_key

TEMPERATURE, TOP_P = 0.7, 0.95
THOUGHT = ("<think>", "</think>")
_MESSAGE = "the-message-goes-here"
_ATTEMPTS = 3


class CutOff(ModelError):
    """A reply ran into its limit of tokens. `text` is what there is of it."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class Chat(Protocol):
    """What a `ModelReader` needs of a language model.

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

    name: str  # tells it from other models, for resuming

    def reply(self, prompt: str, max_tokens: int) -> str:
        """Answer one user message.

        Args:
            prompt: The message.
            max_tokens: The most tokens in the answer.

        Returns:
            The answer, which is never empty.
        """


def without_thought(reply: str) -> str:
    """A template may open the thought itself, and a reply may end before closing it."""
    return reply.rpartition(THOUGHT[1])[2].partition(THOUGHT[0])[0].strip()


def seed_of(prompt: str, attempt: int) -> int:
    """From the prompt alone, so that a request holds nothing else and a reading can be repeated."""
    digest = hashlib.sha256(f"{attempt} {prompt}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:4]) >> 1


class Local:
    """A Llama or Qwen2 language model that runs in this process. Weights load at first use.

    They keep their dtype, and all else is float32. An accelerator rounds a product's inputs, a
    recent NVIDIA GPU to TF32 and a TPU to bfloat16, unless JAX_DEFAULT_MATMUL_PRECISION=highest.

    Args:
        name: Its Hugging Face name, or its folder. It must have a chat template.

    Attributes:
        config: The contents of its `config.json`.
        window: The most tokens in its context.
        tokenizer: Turns text into tokens, and back.
    """

    def __init__(self, name: str | os.PathLike[str] = DEFAULT_MODEL) -> None:
        files = Files.of(name)
        self.config = config = files.json("config.json")
        self.name, self.window = files.name, read_shape(config, files.name).window
        self.version = file_states(top_files(Path(files.name).expanduser()))  # of a folder
        self.tokenizer = Tokenizer(files)
        around = _template(files)
        self._around = [self.tokenizer.encode(part, trusted=True) for part in around]
        ends = [
            c.get("eos_token_id")
            for c in (config, files.json("generation_config.json", optional=True))
        ]
        marks = (self.tokenizer.encode(mark, trusted=True) for mark in THOUGHT)
        self._marks = {
            int(ids[0]): m for m, ids in zip(THOUGHT, marks, strict=True) if len(ids) == 1
        }
        self._opens_a_thought = around[1].rstrip().endswith(THOUGHT[0])
        self.stop = {
            *set(self.tokenizer.special) - self._marks.keys(),
            *np.hstack([e for e in ends if e is not None] or [[]]),
        }

    @functools.cached_property
    def decoder(self) -> Any:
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
        return np.concatenate([self._around[0], self.tokenizer.encode(prompt), self._around[1]])

    def reply(self, prompt: str, max_tokens: int) -> str:
        """Sample an answer to one user message.

        The seed comes from the prompt, so a reading can be repeated.

        Args:
            prompt: The message.
            max_tokens: The most tokens in the answer.

        Returns:
            The answer, which is never empty.

        Raises:
            ModelError: If three attempts give an empty reply.
        """
        from dpjax.lm.generate import generate

        options: dict[str, Any] = {"temperature": TEMPERATURE, "top_p": TOP_P, "stop": self.stop}
        for attempt in range(_ATTEMPTS):
            key = seeded_key(seed_of(prompt, attempt))
            (reply,) = generate(key, self.decoder, [self.tokens(prompt)], max_tokens, **options)
            runs = itertools.groupby(reply, self._marks.get)
            said = "".join(mark or self.tokenizer.decode(list(run)) for mark, run in runs)
            said = THOUGHT[0] * self._opens_a_thought + said
            if text := without_thought(said):
                return text
            if len(reply) == max_tokens and THOUGHT[0] in said:
                raise CutOff(f"{self.name} was still thinking at {max_tokens} tokens; allow more")
        raise ModelError(f"{self.name} gave an empty reply {_ATTEMPTS} times")


class _Generation(jinja2.ext.Extension):
    """transformers marks the assistant's text for training. Here the mark does nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _template(files: Files) -> list[str]:
    """The text before and after a user's message."""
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
    # A template is code from the model's authors.
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    sandbox.globals |= {
        "strftime_now": datetime.datetime.now().strftime,
        "raise_exception": _refuse,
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
