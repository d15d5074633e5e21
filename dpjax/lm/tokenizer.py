"""A model's tokenizer, with the rule that users' text never becomes a special token."""

import functools
import json
import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from dpjax.errors import InputError
from dpjax.lm.hub import Files

# Byte-level vocabularies spell the bytes that do not print as the characters from U+0100 on.
_PRINTING = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTING} | {
    chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTING)))
}
_MARKUP = re.compile(r"<.+>|\[.+\]")
_UNKNOWN = ("<unk>", "[unk]")  # marked as special, but they stand for text


class Tokenizer:
    """Turns text into a model's tokens, and back.

    `ids` lists every token, and `special` those that control the model and stand for no text.
    """

    def __init__(self, files: Files) -> None:
        words = None if files.find("tokenizer.json") else files.find("vocab.txt")
        path = words or files.path("tokenizer.json")
        lower = words and files.json("tokenizer_config.json", optional=True).get(
            "do_lower_case", True
        )
        try:
            source = path.read_text("utf-8")
            editable = tokenizers.Tokenizer.from_str(
                _tokenizer_json(source, bool(lower)) if words else source
            )
            self._compiled = _compile(editable)
            added = self._compiled.added_tokens.values()
            # Some models leave control tokens such as <tool_call> unmarked.
            if unmarked := [
                t.content for t in added if not t.special and _MARKUP.fullmatch(t.content)
            ]:
                editable.add_special_tokens(unmarked)
                self._compiled = _compile(editable)
        except Exception as error:
            raise InputError(f"cannot read {path}: {error}") from None
        self.ids = sorted(self._compiled.get_vocab().values())
        self.special = [i for i, token in self._compiled.added_tokens.items() if token.special]

    def encode(self, text: str, *, trusted: bool = False) -> np.ndarray:
        """Return the text's tokens. Only `trusted` text, a template's, may spell special ones."""
        tokens = self._encode(text, trusted)
        if trusted or self._spelled_out.keys().isdisjoint(tokens):
            return np.array(tokens, np.int32)
        return np.array(
            [i for token in tokens for i in self._spelled_out.get(token, [token])], np.int32
        )

    @functools.cached_property
    def frame(self) -> list[int]:
        """The special tokens that an encoder expects around a text, such as [CLS] and [SEP]."""
        options = {"encode_special_tokens": False, "padding": None, "truncation": None}
        return list(self._compiled.encode("", add_special_tokens=True, **options).ids)

    @functools.cached_property
    def _spelled_out(self) -> dict[int, list[int]]:
        """For each special token that plain text can produce, the tokens of its characters.

        XLM-RoBERTa has such tokens.
        """
        names = {i: self._compiled.added_tokens[i].content for i in self.special}
        return {
            i: [j for character in name for j in self._encode(character, False) if j not in names]
            for i, name in names.items()
            if name.lower() not in _UNKNOWN and i in self._encode(name, False)
        }

    def _encode(self, text: str, trusted: bool) -> list[int]:
        encoding = self._compiled.encode(
            text.encode(errors="replace").decode(),
            add_special_tokens=False,
            encode_special_tokens=not trusted,
            padding=None,
            truncation=None,
        )
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the tokens' text, without any special token."""
        return self._compiled.decode(tokens)

    @functools.cached_property
    def pieces(self) -> list[bytes]:
        """Each token's bytes in the middle of a text. They may be a part of a character."""
        decode = functools.partial(self._compiled.decode, skip_special_tokens=False)
        anchor = next(i for i in self.ids if i not in self.special and decode([i]).isalnum())
        before, pieces = len(decode([anchor])), [b""] * (self.ids[-1] + 1)
        for i in self.ids:
            text, spelling = decode([anchor, i])[before:], self._compiled.id_to_token(i) or ""
            if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
                pieces[i] = bytes.fromhex(byte[1])
            elif "\ufffd" in text and set(spelling) <= _BYTES.keys():
                pieces[i] = bytes(map(_BYTES.__getitem__, spelling))
            else:
                pieces[i] = text.encode()
        return pieces


def _tokenizer_json(words: str, lower: bool) -> str:
    """Return a tokenizer.json for a BERT that has only its vocab.txt."""
    vocab = {word: i for i, word in enumerate(words.removesuffix("\n").split("\n"))}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    names = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
    normalizer = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
    model = {
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    frame = {part: [name, vocab[name]] for part, name in (("cls", "[CLS]"), ("sep", "[SEP]"))}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [
                {"id": vocab[n], "content": n, "special": True} | flags for n in names
            ],
            "normalizer": {"type": "BertNormalizer", "lowercase": lower} | normalizer,
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {"type": "BertProcessing"} | frame,
            "model": {"type": "WordPiece", "vocab": vocab} | model,
        }
    )


def _compile(editable: Any) -> Any:
    """Return a tokenizer with the interface of tokenizers 1, whichever release is installed."""
    return editable.compile() if hasattr(editable, "compile") else _LegacyTokenizer(editable)


class _LegacyTokenizer:
    """The part of tokenizers 1 that is used here, on the 0.x that transformers 5 requires."""

    _lock = threading.Lock()

    def __init__(self, inner: Any) -> None:
        inner.no_padding()
        inner.no_truncation()
        self._inner = inner
        self.added_tokens = inner.get_added_tokens_decoder()
        self.get_vocab, self.id_to_token = inner.get_vocab, inner.id_to_token
        self.decode = inner.decode

    def encode(
        self, text: str, *, add_special_tokens: bool, encode_special_tokens: bool, **_: None
    ) -> Any:
        with self._lock:  # here the rule for special tokens is a state, which threads would share
            self._inner.encode_special_tokens = encode_special_tokens
            return self._inner.encode(text, add_special_tokens=add_special_tokens)
