"""A client for any OpenAI-compatible server, at an address that the user gives."""

import functools
import os
import re
import urllib.parse
from typing import Any, NamedTuple

from dpjax.errors import InputError, count, positive
from dpjax.lm.chat import (
    TEMPERATURE,
    THOUGHT,
    TOP_P,
    CutOff,
    seed_of,
    warn_still_thinking,
    without_thought,
)
from dpjax.lm.hub import ModelError, one_line

KEY_VARIABLE = "OPENAI_API_KEY"
_BREAK = "\u200b"
# A server finds special tokens in a message too: <|im_end|>, </s>, <start_of_turn>, [INST].
_SPECIAL = re.compile(r"<(?=[|｜]|/?[A-Za-z_][\w:]*\|?>|</?SYS)|\[(?=\||/?g?[A-Z_]+\])")
_TOO_LONG = re.compile(r"context|too long|too large|maximum.*(length|tokens)", re.I)
# Values of finish_reason: the reply reached a limit, or the server gave up on it.
_CUT_OFF = ("length", "model_length", "max_tokens")
_BROKEN_OFF = ("abort", "error", "insufficient_system_resource")
# vLLM and llama.cpp read the first, and OpenAI and Ollama the second.
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "none"}


class PromptTooLong(ModelError):
    """The server refused a prompt for its length, or read only a part of it."""


class _Reply(NamedTuple):
    """What a response holds. One that cannot be read is empty."""

    text: str = ""  # without any thought
    thought: bool = False  # whether a thought was marked as such
    ending: str | None = None
    refusal: str | None = None
    prompt_tokens: int = 0


class Server:
    """A language model behind an OpenAI-compatible server.

    Threads may share one. The API key is read from OPENAI_API_KEY, and is never written to a file.
    OPENAI_ORG_ID and OPENAI_PROJECT_ID are sent to OpenAI alone.

    Args:
        url: The API's base, such as http://localhost:8080/v1. A bare host gets /v1.
        model: Its name there.
        timeout: Seconds for one request.
        retries: How often to try again after no connection, a time-out, a rate limit, a server
            error, or a reply that is empty or aborted.
        thinking: If false, ask a model that thinks before it answers not to.

    Attributes:
        name: The model and its address.
    """

    def __init__(
        self, url: str, model: str, *, timeout: float = 600, retries: int = 5, thinking: bool = True
    ) -> None:
        import openai  # slow to import

        self.url, self.model, self.thinking = _checked_url(url), model, thinking
        self.retries = count("retries", retries, least=0)
        self.name = f"{model} at {self.url}"
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds characters that no key has")
        host = urllib.parse.urlsplit(self.url).hostname or ""
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            timeout=openai.Timeout(positive("timeout", timeout), connect=min(timeout, 10)),
            max_retries=self.retries,
            # No redirect may take the text elsewhere, and no proxy may take it off this machine.
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, trust_env=not _is_loopback(host)
            ),
        )
        if not f".{host}".endswith(".api.openai.com"):
            self._client.organization = self._client.project = None
        self._limit_name = "max_tokens"
        self._refused_settings: frozenset[str] = frozenset()

    def reply(self, prompt: str, max_tokens: int, *, greedy: bool = False) -> str:
        """Send one user message to the server, and return its answer.

        Args:
            prompt: The message. Whatever looks like a special token is broken up by a zero-width
                space. The request's seed comes from the prompt.
            max_tokens: The most tokens in the answer.
            greedy: Take the likeliest token at each step, in place of sampling.

        Returns:
            The answer, which is never empty. The model's thought is left out.

        Raises:
            ModelError: If the request fails or the reply is empty or aborted, after any retries.
                At once, if the reply is cut off, refused or filtered, or the prompt is too long.
        """
        for attempt in range(self.retries + 1):
            reply = self._request(prompt, max_tokens, greedy, attempt)
            self._check_read_whole(prompt, reply.prompt_tokens)
            if reply.thought and not self.thinking:
                warn_still_thinking(self.name)
            self._check_ending(reply, max_tokens)
            if reply.text and reply.ending not in _BROKEN_OFF:
                return reply.text
        fault = "an empty or unreadable reply"
        if reply.ending in _BROKEN_OFF:
            fault = f"an unfinished reply (finish_reason={reply.ending})"
        raise ModelError(f"{self.url} gave {fault} {self.retries + 1} times")

    @functools.cached_property
    def window(self) -> int | None:
        """The most tokens in the model's context, or None if the server does not say.

        Only vLLM's and llama.cpp's entries are read, as those refuse a prompt that is too long.
        """
        import openai

        try:
            listed = self._client.with_options(max_retries=0, timeout=10).models.list().data
            (model,) = [each for each in listed if each.id == self.model] or listed
            window = getattr(model, "max_model_len", None) or getattr(model, "meta", {})["n_ctx"]
        except (openai.OpenAIError, AttributeError, KeyError, TypeError, ValueError):
            return None
        return window if isinstance(window, int) else None

    def may_fit(self, prompt: str, max_tokens: int) -> bool:
        """Return whether the server states a context that may hold this message and its answer.

        Only the server can count the tokens, so `reply` may still find the message too long.

        Args:
            prompt: The message, which is not sent.
            max_tokens: The most tokens in the answer.

        Returns:
            False if it has more words than fit, or the context is not known.
        """
        return self.window is not None and len(prompt.split()) + max_tokens <= self.window

    @functools.cached_property
    def may_think(self) -> bool:
        """False if the model finishes a short reply without a thought. The first use asks it."""
        reply = self._request("What is 1 + 1? Reply with one word.", 64, greedy=True)
        return reply.thought or not reply.text or reply.ending in (*_CUT_OFF, *_BROKEN_OFF)

    def _request(self, prompt: str, max_tokens: int, greedy: bool, attempt: int = 0) -> _Reply:
        """Send one request and return its reply, leaving out any setting that is refused."""
        import openai

        limit_name, settings = self._limit_name, self._settings(prompt, greedy, attempt)
        try:
            response = self._client.chat.completions.create(
                model=self.model,
                messages=[{"role": "user", "content": escape_special_tokens(prompt)}],
                extra_body=settings | {limit_name: max_tokens},
            )
        except (AttributeError, IndexError, KeyError, TypeError, ValueError):
            return _Reply()
        except openai.APITimeoutError:
            raise ModelError(
                f"{self.url} did not answer in time; raise the timeout, or use a smaller chunk"
            ) from None
        except openai.APIConnectionError:
            raise ModelError(f"cannot reach {self.url}; check the address and the server") from None
        except openai.APIStatusError as error:
            refused = {name for name in settings if re.search(rf"\b{name}\b", error.message)}
            if limit_name == "max_tokens" and "max_completion_tokens" in error.message:
                self._limit_name = "max_completion_tokens"  # some servers take only the newer name
            elif refused and error.status_code in (400, 422):  # some models take only defaults
                self._refused_settings |= refused
            else:
                raise self._explain(error.status_code, error.message) from None
            return self._request(prompt, max_tokens, greedy, attempt)
        if failure := getattr(response, "error", None):
            raise self._explain(200, str(failure))
        return _parse(response)

    def _settings(self, prompt: str, greedy: bool, attempt: int) -> dict[str, object]:
        """Return a request's settings, without those that the server has refused."""
        settings: dict[str, object] = {"seed": seed_of(prompt, attempt)}
        settings |= {"temperature": 0} if greedy else {"temperature": TEMPERATURE, "top_p": TOP_P}
        if not self.thinking:
            if self._refused_settings >= _NO_THINKING.keys():
                raise ModelError(f"{self.url} has no way to turn thinking off for {self.model}")
            settings |= _NO_THINKING
        return {name: settings[name] for name in settings if name not in self._refused_settings}

    def _check_ending(self, reply: _Reply, max_tokens: int) -> None:
        """Raise an error for a refusal, a filter or a limit, which a retry would meet again."""
        if reply.refusal:
            raise ModelError(f"{self.model} refused to answer: {one_line(str(reply.refusal))}")
        if reply.ending == "content_filter":
            raise ModelError(f"the content filter of {self.url} stopped the reply")
        if reply.ending in _CUT_OFF:
            raise CutOff(
                f"the reply of {self.model} was cut off at its limit of {max_tokens} tokens "
                f"(finish_reason={reply.ending}); allow more answer or memory tokens, or if the "
                "model thinks first, turn its thinking off",
                reply.text,
                after_thought=reply.thought,
            )

    def _check_read_whole(self, prompt: str, read: int) -> None:
        """Raise an error if the server cut the prompt without saying so, as Ollama does.

        A suspicious count of tokens is confirmed by a longer prompt, which then counts no more.
        """
        at_a_limit = min(read % 1024, -read % 1024) <= 8
        if read >= 256 and (at_a_limit or read < 0.9 * len(prompt.split())):
            longer = self._request("1 2 3 4 5 6 7 8 9\n" * 4 + prompt, 16, greedy=True)
            if longer.prompt_tokens <= read + 8:
                raise PromptTooLong(
                    f"{self.url} read only {read:,} tokens of the prompt and dropped the rest; use "
                    "a smaller chunk, or raise its context (for Ollama, OLLAMA_CONTEXT_LENGTH)"
                )

    def _explain(self, status: int, message: str) -> ModelError:
        """Return the error to raise for a failed request, with the key left out."""
        if status == 401:  # the server's own words may quote a part of the key
            return ModelError(f"{self.url} refused the API key (401); set {KEY_VARIABLE}")
        reason = one_line(message.replace(self._key, "***") if self._key else message)
        if status == 403:
            return ModelError(f"{self.url} forbids the request: {reason}")
        if status == 429:
            return ModelError(
                f"{self.url} still limits the rate after {self.retries} retries: {reason}"
            )
        if status == 413 or (400 <= status < 500 and _TOO_LONG.search(reason)):
            return PromptTooLong(
                f"the prompt is too long for {self.model}; use a smaller chunk: {reason}"
            )
        return ModelError(f"{self.url} failed: {reason}")


def escape_special_tokens(prompt: str) -> str:
    """Return the prompt with a zero-width space inside whatever looks like a special token."""
    return _SPECIAL.sub(lambda found: found[0] + _BREAK, prompt.encode(errors="replace").decode())


def _parse(response: Any) -> _Reply:
    """Return the reply in a response, which the client has not checked and may hold anything."""
    try:
        choice = response.choices[0]
        content = getattr(choice.message, "content", None) or ""
        thought = any(getattr(choice.message, f, None) for f in ("reasoning", "reasoning_content"))
        refusal = getattr(choice.message, "refusal", None)
        if isinstance(content, list):
            parts = [{"text": part} if isinstance(part, str) else part for part in content]
            thought |= any(part.get("type") in ("thinking", "reasoning") for part in parts)
            refusal = refusal or "".join(part.get("refusal") or "" for part in parts)
            texts = (p for p in parts if p.get("type", "text") in ("text", "output_text"))
            content = "".join(part["text"] for part in texts)
        content = content.encode(errors="replace").decode().replace(_BREAK, "")
    except (AttributeError, IndexError, KeyError, TypeError):
        return _Reply()
    read = getattr(getattr(response, "usage", None), "prompt_tokens", None)
    return _Reply(
        text=without_thought(content),
        thought=thought or any(mark in content for mark in THOUGHT),
        ending=choice.finish_reason,
        refusal=refusal,
        prompt_tokens=read if isinstance(read, int) else 0,
    )


def _is_loopback(host: str) -> bool:
    return bool(re.fullmatch(r"(.+\.)?localhost|127(\.\d+){3}|::1|0\.0\.0\.0", host))


def _checked_url(url: str) -> str:
    """Return the API's base address, refusing one that is malformed or holds a secret."""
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
