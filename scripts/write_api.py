"""Write docs/api.md from the docstrings of the public names."""

import ast
import functools
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from pages import DOCS, write_part

# A package stands for the names in its `__all__`.
LISTED = (
    "dpjax.InputError",
    "dpjax.privacy",
    "dpjax.privacy.store.Store",
    "dpjax.privacy.store.Spending",
    "dpjax.noisyhead",
    "dpjax.attention",
    "dpjax.attention.layer.PrivateCrossAttention",
    "dpjax.attention.sums.Problem",
    "dpjax.memory",
    "dpjax.text",
    "dpjax.generation",
    "dpjax.lm",
    "dpjax.audit",
    "dpjax.falsify",
    "dpjax.sweep",
)
_SECTION = re.compile(r"^(\w+):\n((?:    .*\n|\n)+)", re.MULTILINE)
_PROPERTIES = (property, functools.cached_property)


def members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a function, or a class and then its own public methods and properties."""
    if inspect.isclass(value):
        yield name, value
        fields = inspect.get_annotations(value)  # whose defaults may be functions
        for key, member in vars(value).items():
            if key not in fields and (key == "__call__" or not key.startswith("_")):
                yield from members(f"{name}.{key}", getattr(member, "__func__", member))
    elif isinstance(value, _PROPERTIES) or (
        callable(value) and inspect.isfunction(inspect.unwrap(value))
    ):
        yield name, value


def public_names() -> Iterator[tuple[str, Any]]:
    """Yield every public function, class, method and property, under its full name."""
    for name in LISTED:
        value = pkgutil.resolve_name(name)
        if inspect.ismodule(value):
            for key in value.__all__:
                yield from members(f"{name}.{key}", getattr(value, key))
        else:
            yield from members(name, value)


def arguments(value: Any) -> str:
    """Return the arguments in brackets, without their types. A property has none."""
    if isinstance(value, _PROPERTIES) or (inspect.isclass(value) and issubclass(value, Exception)):
        return ""
    signature = inspect.signature(value)
    plain = [
        each.replace(annotation=each.empty, default=_shown(each.default))
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(plain)).replace("Ellipsis", "...")


def _shown(default: Any) -> Any:
    """Return a default that reads as a literal, and an ellipsis for any other."""
    try:
        ast.literal_eval(repr(default))
    except (ValueError, SyntaxError):
        return default if default is inspect.Parameter.empty else ...
    return default


def markdown(docstring: str) -> str:
    """Return a docstring with its sections as Markdown."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title.startswith("Example"):
            return f"```pycon\n{body}\n```\n\n"
        if title in ("Args", "Attributes", "Raises"):
            items = re.sub(r"^(\S+): ", r"- `\1`: ", re.sub(r"\n +", " ", body), flags=re.MULTILINE)
            return f"{items}\n\n" if title == "Args" else f"{title}:\n\n{items}\n\n"
        return f"*{title}:* {body}\n\n"

    return _SECTION.sub(section, inspect.cleandoc(docstring) + "\n").strip()


def reference() -> str:
    """Return the page's text: a part for each package, and in it an entry for each name."""
    parts, package = [], None
    for name, value in public_names():
        short = name.removeprefix("dpjax.")
        if (first := short.partition(".")[0] if "." in short else "dpjax") != package:
            package = first
            parts.append(f"## {package}")
        parts.append(f"### {short.replace('__call__', '`__call__`')}")
        if listed := arguments(value):
            parts.append(f"`{short.rpartition('.')[2]}{listed}`")
        parts.append(markdown(value.__doc__))
    return "\n\n".join(parts)


if __name__ == "__main__":
    write_part(DOCS / "api.md", reference())
