"""Methods, their options, and the families that hold them.

A method is a function from a public problem to a mechanism. Its keyword arguments are its options.
"""

import contextlib
import dataclasses
import functools
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from dpjax.errors import InputError, unknown
from dpjax.io.code import function_named, is_users
from dpjax.privacy.guarantee import Guarantee
from dpjax.privacy.mechanism import Mechanism

Method = Callable[..., Mechanism]
"""A function from a family's problem to a `Mechanism`. Its keyword arguments are its options."""

M = TypeVar("M", bound=Method)

ANY_OTHER = "**"  # stands for the names that a method with `**options` takes
REQUIRED = inspect.Parameter.empty
_KINDS = (bool, int, float, str)


class Neighbours(NamedTuple):
    """Two inputs that differ in one record, chosen to make a method's privacy loss large.

    Attributes:
        problem: What the method is calibrated for.
        a: The private data.
        b: The same, with one record replaced.
        distance: Between them, if the guarantee is a metric one.
        options: Those that make this pair hardest, for the methods that have them.
    """

    problem: Any
    a: Any
    b: Any
    distance: float | None = None
    options: Mapping[str, Any] = types.MappingProxyType({})


HardestNeighbours = Callable[..., Mapping[str, Neighbours]]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """Methods that solve one kind of problem. Experiments, releases and audits all read this.

    Attributes:
        name: As in `dpjax audit NAME`.
        problem: A frozen dataclass of public facts, with `epsilon` and `delta`.
        methods: By name, and read-only. The first is the default.
        neighbours: `(epsilon, delta) -> {name: Neighbours}`, for audits. Any further arguments are
            sizes, which a user may set. A method may bring its own, as its attribute `neighbours`.
    """

    name: str
    problem: type
    methods: Mapping[str, Method]
    neighbours: HardestNeighbours

    def __post_init__(self) -> None:
        if not self.methods:
            raise InputError(f"the family {self.name} needs at least one method")
        # Read-only, since a sweep takes a name in one of our families to mean our own code.
        object.__setattr__(self, "methods", types.MappingProxyType(dict(self.methods)))

    @functools.cached_property
    def options(self) -> tuple[str, ...]:
        """The names of its own methods' options."""
        names = (name for method in self.methods.values() for name in options_of(method))
        return tuple(dict.fromkeys(names))

    def method(self, method: str | Method) -> Method:
        """Find a method by its name.

        Args:
            method: A name in `methods`, `module:attr`, or the function itself.

        Returns:
            The function.
        """
        if callable(method):
            return method
        if not isinstance(method, str):
            raise InputError(f"method must be a name or a function, got {type(method).__name__}")
        if method in self.methods:
            return self.methods[method]
        if not is_users(method):
            raise InputError(f"{unknown('method', method, self.methods)} (yours is module:attr)")
        return function_named(method)

    def build(self, method: str | Method, problem: Any, /, **options: Any) -> Mechanism:
        """Calibrate a method for a problem.

        Args:
            method: A name in `methods`, `module:attr`, or the function itself.
            problem: An instance of `problem`.
            **options: The method's own. One that it does not have is an error. None leaves one of
                the family's options at its default.

        Returns:
            The mechanism.

        Examples:
            >>> from dpjax import noisyhead
            >>> problem = noisyhead.Problem(N=1000, L=10, D=2, epsilon=1, delta=1e-5)
            >>> noisyhead.FAMILY.build("noisyhead", problem, lam=0.1).settings["lam"]
            0.1
        """
        if not isinstance(problem, self.problem):
            wanted, got = self.problem.__name__, type(problem).__name__
            raise InputError(f"problem must be a {wanted} of the family {self.name}, got {got}")
        function, label = self.method(method), name_of(method)
        given = {k: v for k, v in options.items() if v is not None or k not in self.options}
        for name in given:
            self.check_option(name, [method])
        for name, option in options_of(function).items():
            if option.default is REQUIRED and name not in (*given, ANY_OTHER):
                raise InputError(
                    f"{label} needs a value for {name}; a method takes the problem, then options"
                )
        made = function(problem, **given)
        if not isinstance(made, Mechanism):
            raise InputError(f"{label} must return a privacy.Mechanism, got {type(made).__name__}")
        if not callable(made.kernel) or not isinstance(made.guarantee, Guarantee | None):
            raise InputError(f"{label} must return Mechanism(function, guarantee or None)")
        return made

    def check_option(self, name: str, methods: Iterable[str | Method]) -> None:
        """Refuse an option that none of the chosen methods has.

        Args:
            name: The option's.
            methods: The chosen methods, each as for `method`.
        """
        methods = list(methods)
        known = [option for method in methods for option in options_of(self.method(method))]
        if name in known or ANY_OTHER in known:
            return
        chosen = ", ".join(map(name_of, methods))
        if owners := [key for key, method in self.methods.items() if name in options_of(method)]:
            raise InputError(
                f"{chosen} has no option {name}; leave it out, or name a method that has it: "
                f"{', '.join(owners)}"
            )
        if not known:
            raise InputError(f"unknown option {name!r}: {chosen} takes no options")
        raise unknown("option", name, known, chosen)


class Option(NamedTuple):
    """A method's keyword argument, as its signature and its docstring describe it."""

    kind: type | None  # None where the signature does not give one of `_KINDS`
    default: Any
    about: str

    @property
    def has_default(self) -> bool:
        """Whether it has a default value. None does not count, since the method derives one."""
        return self.default is not None and self.default is not REQUIRED

    def suits(self, value: object) -> bool:
        """Tell whether a value fits: text for an option of text, and else a number."""
        return self.kind is None or (self.kind is str) == isinstance(value, str)


def options_of(method: Callable[..., Any]) -> Mapping[str, Option]:
    """Return every argument after the problem, by name."""
    read = _read_options if isinstance(method, typing.Hashable) else _read_options.__wrapped__
    return read(method)


def options_for(method: Method, shared: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the options that this method takes, from those given for several methods."""
    own = options_of(method)
    return {name: x for name, x in shared.items() if name in own and own[name].suits(x)}


def with_neighbours(neighbours: HardestNeighbours, *names: str) -> Callable[[M], M]:
    """Return a decorator that gives a method its own hardest neighbours: all, or those named."""

    @functools.wraps(neighbours)
    def chosen(epsilon: float, delta: float, **sizes: int) -> Mapping[str, Neighbours]:
        pairs = neighbours(epsilon, delta, **sizes)
        return {name: pairs[name] for name in names or pairs}

    def decorate(method: M) -> M:
        vars(method)["neighbours"] = chosen
        return method

    return decorate


def name_of(method: str | Method) -> str:
    """Return the name that a method goes by in messages and in the ledger."""
    return method if isinstance(method, str) else getattr(method, "__name__", type(method).__name__)


@functools.lru_cache(maxsize=256)
def _read_options(method: Callable[..., Any]) -> Mapping[str, Option]:
    """Read a method's options from its signature and its docstring."""
    signature = inspect.signature(method)
    with contextlib.suppress(Exception):  # annotations that are text may name what is not imported
        signature = inspect.signature(method, eval_str=True)
    parameters = list(signature.parameters.values())
    if not parameters or parameters[0].kind is inspect.Parameter.KEYWORD_ONLY:
        raise InputError("a method's first argument is the problem: def method(problem, *, ...)")
    text, options = inspect.getdoc(getattr(method, "func", method)) or "", {}
    for each in parameters[1:]:
        if each.kind is not each.VAR_POSITIONAL:
            found = re.search(rf"^( +){each.name}(?: \(.*\))?: (.*(?:\n\1 +.*)*)", text, re.M)
            name = ANY_OTHER if each.kind is each.VAR_KEYWORD else each.name
            options[name] = Option(
                _kind(each), each.default, " ".join(found[2].split()) if found else ""
            )
    return options


def _kind(parameter: inspect.Parameter) -> type | None:
    """Return a parameter's type, if it is one that a command line can give."""
    hint = parameter.annotation
    if hint is parameter.empty:  # `scale=1` may well be set to 0.5
        return type(parameter.default) if type(parameter.default) in (bool, float, str) else None
    kinds = {hint}
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        kinds = set(typing.get_args(hint)) - {type(None)}
    elif typing.get_origin(hint) is typing.Literal:
        kinds = set(map(type, typing.get_args(hint)))
    return next((kind for kind in _KINDS if kinds == {kind}), None)
