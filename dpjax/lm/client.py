"""Chatting with any OpenAI-compatible server, at an address that the user gives."""

import os
import re
import urllib.parse
from typing import Any

from dpjax.errors import InputError, count, positive
from dpjax.lm.chat import TEMPERATURE, TOP_P, CutOff, seed_of, without_thought
from dpjax.lm.hub import ModelError

KEY_VARIABLE = "OPENAI_API_KEY"
_BREAK = "\u200b"
# A server finds special tokens in a message too: <|im_end|>, </s>, <start_of_turn>, [INST].
_SPECIAL = re.compile(r"<(?=[|｜]|/?[A-Za-z_][\w:]*\|?>|</?SYS)|\[(?=\||/?g?[A-Z_]+\])")
_TOO_LONG = re.compile(r"context|too long|too large|maximum.*(length|tokens)", re.I)


class Server:
    """A language model behind an OpenAI-compatible server.

    Threads may share one. The API key is read from OPENAI_API_KEY, and is never written to a file.

    Args:
        url: The API's base, such as http://localhost:8080/v1. A bare host gets /v1.
        model: Its name there.
        timeout: Seconds for one request.
        retries: How often to try again after no connection, a time-out, a rate limit, a server
            error or an empty reply.

    Attributes:
        name: The model and its address.
    """

    def __init__(self, url: str, model: str, *, timeout: float = 600, retries: int = 5) -> None:
        import openai  # slow to import

        self.url, self.model, self.retries = (
            checked_url(url),
            model,
            count("retries", retries, least=0),
        )
        self.name = f"{model} at {self.url}"
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds characters that no key has")
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=key or "none",
            timeout=openai.Timeout(positive("timeout", timeout), connect=min(timeout, 10)),
            max_retries=self.retries,
            # No redirect may take the text elsewhere, and no proxy may take it off this machine.
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, trust_env=not _is_local(self.url)
            ),
        )
        self._limit, self._unwanted = "max_tokens", frozenset[str]()

    def reply(self, prompt: str, max_tokens: int) -> str:
        """Send one user message to the server, and return its answer.

        Args:
            prompt: The message. Whatever looks like a special token is broken up by a zero-width
                space. The request's seed comes from the prompt.
            max_tokens: The most tokens in the answer.

        Returns:
            The answer, which is never empty. Text between `<think>` marks is left out.

        Raises:
            ModelError: If the request fails or the reply is empty, after any retries. At once, if
                the reply is cut off, refused or filtered, or the server cut the prompt.
        """
        for attempt in range(self.retries + 1):
            response = self._request(prompt, max_tokens, attempt)
            self._check_read_whole(prompt, response)
            if text := self._text(response, max_tokens):
                return text
        raise ModelError(f"{self.url} gave an empty or unreadable reply {self.retries + 1} times")

    def _request(self, prompt: str, max_tokens: int, attempt: int) -> Any:
        import openai

        limit, unwanted = self._limit, self._unwanted
        sampling = {"temperature": TEMPERATURE, "top_p": TOP_P, "seed": seed_of(prompt, attempt)}
        sampling = {name: value for name, value in sampling.items() if name not in unwanted}
        try:
            response: Any = self._client.chat.completions.create(
                model=self.model,
                messages=[{"role": "user", "content": as_text(prompt)}],
                extra_body=sampling | {limit: max_tokens},
            )
        except (AttributeError, IndexError, KeyError, TypeError, ValueError):
            return None
        except openai.APITimeoutError:
            raise ModelError(f"{self.url} did not answer in time; raise the timeout") from None
        except openai.APIConnectionError:
            raise ModelError(f"cannot reach {self.url}; check the address and the server") from None
        except openai.APIStatusError as error:
            refused = {name for name in sampling if re.search(rf"\b{name}\b", error.message)}
            if limit == "max_tokens" and "max_completion_tokens" in error.message:
                self._limit = "max_completion_tokens"  # some servers take only the newer name
            elif refused and error.status_code in (400, 422):  # some models take only defaults
                self._unwanted = self._unwanted | refused
            else:
                raise self._explained(error.status_code, error.message) from None
            return self._request(prompt, max_tokens, attempt)
        if said := getattr(response, "error", None):
            raise self._explained(200, str(said))
        return response

    def _text(self, response: Any, max_tokens: int) -> str:
        """Asking again would meet the same refusal, filter or limit, so those are errors."""
        try:
            choice = response.choices[0]
            ending, refusal = choice.finish_reason, getattr(choice.message, "refusal", None)
            content = getattr(choice.message, "content", None) or ""
            text = without_thought(content.encode(errors="replace").decode().replace(_BREAK, ""))
        except (AttributeError, IndexError, KeyError, TypeError):
            return ""
        if refusal:
            raise ModelError(f"{self.model} refused to answer: {_shown(str(refusal))}")
        if ending == "content_filter":
            raise ModelError(f"the content filter of {self.url} stopped the reply")
        if ending == "length":
            raise CutOff(
                f"the reply of {self.model} was cut off at its limit of {max_tokens} tokens "
                "(finish_reason=length); allow more answer or memory tokens",
                text,
            )
        return text

    def _check_read_whole(self, prompt: str, response: Any) -> None:
        """Ollama cuts a long prompt without a word, and then a longer one counts no more."""
        read = _prompt_tokens(response)
        at_a_limit = min(read % 1024, -read % 1024) <= 8
        if read >= 256 and (at_a_limit or read < 0.9 * len(prompt.split())):
            longer = self._request("1 2 3 4 5 6 7 8 9\n" * 4 + prompt, 16, 0)
            if _prompt_tokens(longer) <= read + 8:
                raise ModelError(
                    f"{self.url} read only {read:,} tokens of the prompt and dropped the rest; use "
                    "a smaller chunk, or raise its context (for Ollama, OLLAMA_CONTEXT_LENGTH)"
                )

    def _explained(self, status: int, message: str) -> ModelError:
        if status in (401, 403):  # the server's own words may quote the key
            return ModelError(f"{self.url} refused the API key ({status}); set {KEY_VARIABLE}")
        said = (
            message
            if self._client.api_key == "none"
            else message.replace(self._client.api_key, "***")
        )
        said = _shown(said)
        if status == 429:
            return ModelError(
                f"{self.url} still limits the rate after {self.retries} retries: {said}"
            )
        if status == 413 or (400 <= status < 500 and _TOO_LONG.search(said)):
            return ModelError(
                f"the prompt is too long for {self.model}; use a smaller chunk: {said}"
            )
        return ModelError(f"{self.url} failed: {said}")


def _shown(text: str) -> str:
    return "".join(filter(str.isprintable, text))[:300]


def _prompt_tokens(response: Any) -> int:
    read = getattr(getattr(response, "usage", None), "prompt_tokens", 0)
    return read if isinstance(read, int) else 0


def as_text(prompt: str) -> str:
    """With a zero-width space inside whatever looks like a special token."""
    return _SPECIAL.sub(lambda found: found[0] + _BREAK, prompt.encode(errors="replace").decode())


def _is_local(url: str) -> bool:
    host = urllib.parse.urlsplit(url).hostname or ""
    return bool(re.fullmatch(r"(.+\.)?localhost|127(\.\d+){3}|::1|0\.0\.0\.0", host))


def checked_url(url: str) -> str:
    try:
        parts = urllib.parse.urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InputError("the server must be an address such as http://localhost:8080/v1")
    if parts.username or parts.password or parts.query:
        raise InputError(f"the server's address is shown and stored; put a key in {KEY_VARIABLE}")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return urllib.parse.urlunsplit((parts.scheme, parts.netloc, path or "/v1", "", ""))
