"""Methods as values, and the families that hold ours."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from dpjax.errors import InputError, unknown
from dpjax.io.code import function_named, is_users
from dpjax.privacy.guarantee import Guarantee
from dpjax.privacy.mechanism import Mechanism
from dpjax.privacy.options import ANY_OTHER, REQUIRED, options_of
from dpjax.privacy.sampling import ADD_REMOVE, REPLACE

Method = Callable[..., Mechanism]
"""A function from a family's problem to a `Mechanism`. Its keyword arguments are its options."""

M = TypeVar("M", bound=Method)


class Neighbours(NamedTuple):
    """Two inputs that differ in one record, chosen to make a method's privacy loss large.

    Attributes:
        problem: What the method is calibrated for.
        a: The private data.
        b: The same, with one record replaced.
        distance: Between them, if the guarantee is a metric one.
    """

    problem: Any
    a: Any
    b: Any
    distance: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """Methods that solve one kind of problem. Experiments, releases and audits all read this.

    Attributes:
        name: As in `dpjax audit NAME`.
        problem: A frozen dataclass of public facts, with `epsilon` and `delta`. If it has the
            field `presets`, a mapping, it sets the options of these methods, and those of any
            other method whose default is None.
        methods: By name. The first is the default.
        neighbours: `(epsilon, delta) -> {name: Neighbours}`, for audits. A method may bring its
            own, as its attribute `neighbours`.
        save: `(path, release)`, which writes a release to a new file.
        load: `path -> release`.
        check_option: `(name, value) -> value`, which refuses a bad option of these methods.
    """

    name: str
    problem: Any
    methods: Mapping[str, Method]
    neighbours: Callable[[float, float], Mapping[str, Neighbours]]
    save: Callable[..., None] | None = None
    load: Callable[..., Any] | None = None
    check_option: Callable[[str, Any], Any] = lambda name, value: value

    def __post_init__(self) -> None:
        if not self.methods:
            raise InputError(f"the family {self.name} needs at least one method")
        methods = {name: self._preset(method) for name, method in self.methods.items()}
        object.__setattr__(self, "methods", methods)

    @functools.cached_property
    def options(self) -> tuple[str, ...]:
        """The names of its own methods' options."""
        return tuple({name: 0 for method in self.methods.values() for name in options_of(method)})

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
            **options: The method's own. One that it does not use is an error.

        Returns:
            The mechanism.

        Examples:
            >>> from dpjax import noisyhead
            >>> problem = noisyhead.Problem(N=1000, L=10, D=2, epsilon=1, delta=1e-5)
            >>> noisyhead.FAMILY.build("moments", problem, lam=0.1).settings["lam"]
            0.1
        """
        if not isinstance(problem, self.problem):
            wanted, got = self.problem.__name__, type(problem).__name__
            raise InputError(f"problem must be a {wanted} of the family {self.name}, got {got}")
        function, label = self.method(method), name_of(method)
        reads = options_of(function)
        shared = {k: v for k, v in options.items() if k in self.options and v is not None}
        if hasattr(problem, "presets"):
            problem = dataclasses.replace(problem, presets={**problem.presets, **shared})
        presets = _presets_for(function, problem)  # a default that the method states comes first
        given = {k: v for k, v in presets.items() if not reads[k].has_default}
        for name, value in options.items():
            if name in reads or ANY_OTHER in reads:
                given |= {} if value is None and name in self.options else {name: value}
            elif name not in self.options:
                raise unknown("option", name, [*reads, *self.options], label)
        for name in reads.keys() - given.keys() - {ANY_OTHER}:
            if reads[name].default is REQUIRED:
                raise InputError(
                    f"{label} needs a value for {name}; a method takes the problem, then options"
                )
        made = _checked(function(problem, **given), label)
        for name in shared.keys() - given.keys() - made.settings.keys():
            if name == "adjacency" and shared[name] in (REPLACE, "replace") and _replaces(made):
                continue  # that is what the method gives anyway
            owners = [key for key, each in self.methods.items() if name in options_of(each)]
            raise InputError(
                f"{label} has no option {name}; leave it out, or name a method that has it: "
                f"{', '.join(owners)}"
            )
        asked = getattr(problem, "presets", {}).get("adjacency")
        if asked == ADD_REMOVE and made.guarantee and made.guarantee.adjacency != asked:
            raise InputError(f"{label} does not offer adjacency={asked}")
        return made

    def _preset(self, method: Method) -> Method:
        """So that a user's method which calls this one gets just what it gives alone."""

        @functools.wraps(method)
        def preset(problem: Any, **options: Any) -> Mechanism:
            given = {name: value for name, value in options.items() if value is not None}
            for name in given.keys() - options_of(method).keys():
                raise unknown("option", name, options_of(method), name_of(method))
            values = {**getattr(problem, "presets", {}), **given}
            values = {name: self.check_option(name, value) for name, value in values.items()}
            return method(problem, **{k: values[k] for k in _presets_for(method, problem) | given})

        return preset


def presets_field() -> Any:
    """A problem's `presets`. The problem stays hashable, and so can be static under jit."""
    return dataclasses.field(default_factory=dict, hash=False)


def brings(**attributes: Any) -> Callable[[M], M]:
    """A decorator for what a method brings along, such as its `neighbours`."""

    def decorate(method: M) -> M:
        vars(method).update(attributes)
        return method

    return decorate


def only(neighbours: Callable[..., Mapping[str, Neighbours]], *names: str) -> Callable[[M], M]:
    """A decorator for a method whose hardest neighbours are these few."""
    return brings(neighbours=lambda *budget: {name: neighbours(*budget)[name] for name in names})


def name_of(method: str | Method) -> str:
    return method if isinstance(method, str) else getattr(method, "__name__", type(method).__name__)


def _presets_for(method: Method, problem: Any) -> dict[str, Any]:
    reads, presets = options_of(method), getattr(problem, "presets", {})
    return {k: v for k, v in presets.items() if k in reads and reads[k].suits(v)}


def _replaces(made: Mechanism) -> bool:
    return made.guarantee is not None and made.guarantee.adjacency == REPLACE


def _checked(made: Any, label: str) -> Mechanism:
    if not isinstance(made, Mechanism):
        raise InputError(f"{label} must return a privacy.Mechanism, got {type(made).__name__}")
    if not callable(made.kernel) or not isinstance(made.guarantee, Guarantee | None):
        raise InputError(f"{label} must return Mechanism(function, guarantee or None)")
    return made
