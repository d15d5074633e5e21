"""One record's gradient in factors, which are far smaller than the gradient itself.

A dense layer's gradient is a product of its inputs and its outputs' gradients, and an embedding's
is a few rows. JAX's own program for the gradient ends in that very product or scatter, so this
module cuts the program short before it. A gradient that ends in anything else is computed whole.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun
from jax.tree_util import Partial
from jax.typing import DTypeLike

from dpjax.pytrees import as_pytree, static_field

Atom = Var | Literal

_MOST_TOKENS = 256  # past this, the bound on rounding leaves one record to a group
_LEAST_ENTRIES = 2048  # a smaller gradient costs less than a place in the shuffle that groups need
_PRODUCTS_PER_ENTRY = 64  # multiplications that cost as much as writing and reading one entry


class Whole(NamedTuple):
    """A parameter's gradient, flat."""

    entries: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    """How a matrix holds a parameter: it has these axes in this order, cut into two sides."""

    shape: tuple[int, ...] = static_field()
    left_axes: tuple[int, ...] = static_field()
    right_axes: tuple[int, ...] = static_field()

    @property
    def sides(self) -> tuple[int, int]:
        """Return the matrix's shape."""
        height = math.prod(self.shape[axis] for axis in self.left_axes)
        return height, math.prod(self.shape[axis] for axis in self.right_axes)

    def flatten(self, matrix: jax.Array) -> jax.Array:
        """Return the matrix's entries in the parameter's own order."""
        axes = self.left_axes + self.right_axes
        array = matrix.reshape([self.shape[axis] for axis in axes])
        return array.transpose(np.argsort(axes)).ravel()


class Product(NamedTuple):
    """The gradient leftᵀ·right, with a row of `right` for each token in each use of a parameter.

    Where the parameter is also a table that is looked up, `left` goes on with one-hot rows, for
    which `indices` stand. An index of −1 is a row of zeros.
    """

    left: jax.Array
    indices: jax.Array
    right: jax.Array
    layout: Layout


class Rows(NamedTuple):
    """A gradient that is zero but for `rows`, added at `indices`. An index of −1 adds nothing."""

    indices: jax.Array
    rows: jax.Array
    layout: Layout


Factors = Whole | Product | Rows


class FactoredGradient(NamedTuple):
    """A function from a record to its gradient's factors, and what a call of it costs."""

    compute: Callable[[Any, Any], list[Factors]]  # of the parameters and a record; one for a leaf
    tokens: int  # the most rows in a `Product`, or 0 if there is none
    product_size: int  # the entries of all the parameters whose gradient is a `Product`
    own_size: int  # the numbers that are computed for each record
    shared_size: int  # the numbers that all records read, such as weights
    operations: int


class _Side(NamedTuple):
    """An operand of the product or scatter that ends a gradient."""

    atom: Atom
    token_axes: tuple[int, ...]
    axes: Mapping[int, int]  # from each axis of the gradient that it spans to its own axis
    clamps: bool | None = None  # only for indices: whether one that is out of range is clamped


_Term = tuple[_Side, _Side]


def factor_gradient(
    loss: Callable[[Any, Any], jax.Array], params: Any, record: Any, dtype: DTypeLike
) -> FactoredGradient:
    """Trace the gradient of `loss(params, record)`, and return it in factors of this dtype."""
    loss = as_pytree(loss)
    # Shapes alone: a program that knew which devices hold its inputs could not be shared out anew.
    shapes = jax.tree.map(_shape_and_type, (loss, params, record))
    program = _inline_calls(jax.make_jaxpr(lambda f, *inputs: jax.grad(f)(*inputs))(*shapes))
    made_by = {var: equation for equation in program.eqns for var in equation.outvars}
    gradients = program.jaxpr.outvars
    plans = [_choose_factors(gradient, made_by) for gradient in gradients]
    wanted: list[Atom] = []
    for gradient, plan in zip(gradients, plans, strict=True):
        wanted += [side.atom for term in plan[1] for side in term] if plan else [gradient]
    program = _cut_short(program, wanted)

    def compute(loss: Partial, params: Any, record: Any) -> list[Factors]:
        arrays = iter(jaxpr_as_fun(program)(*jax.tree.leaves((loss, params, record))))
        factors: list[Factors] = []
        for plan in plans:
            if plan is None:
                factors.append(Whole(jnp.asarray(next(arrays), dtype).ravel()))
            else:
                operands = [(next(arrays), next(arrays)) for _ in plan[1]]
                factors.append(_join_terms(*plan, operands, dtype))
        return factors

    products = [plan for plan in plans if plan and not _only_looks_up(plan[1])]
    return FactoredGradient(
        Partial(compute, loss),
        max((_count_tokens(terms) for _, terms in products), default=0),
        sum(math.prod(layout.shape) for layout, _ in products),
        *_count_numbers(program, len(jax.tree.leaves((loss, params)))),
        len(program.eqns),
    )


def _shape_and_type(x: Any) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(x)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


def _choose_factors(
    gradient: Atom, made_by: Mapping[Var, JaxprEqn]
) -> tuple[Layout, list[_Term]] | None:
    """Return the terms that add up to a gradient, or None if it must or should be whole."""
    equation = _maker(gradient, made_by)
    while equation and (_is_cast(equation) or _is_reshape(equation)):  # the flat order stays
        gradient = equation.invars[0]
        equation = _maker(gradient, made_by)
    shape = _shape(gradient)
    terms = _find_terms(gradient, tuple(range(len(shape))), made_by)
    if not terms:
        return None
    # Indices are always on the left. Otherwise the first axis is, which saves a transposition.
    upright = terms[0] if 0 in terms[0][0].axes else terms[0][::-1]
    first = next((term for term in terms if term[0].clamps is not None), upright)
    layout = Layout(shape, tuple(sorted(first[0].axes)), tuple(sorted(first[1].axes)))
    terms = [term if term[0].axes.keys() == first[0].axes.keys() else term[::-1] for term in terms]
    for left, right in terms:
        if left.axes.keys() != first[0].axes.keys() or right.clamps is not None:
            return None
    terms.sort(key=lambda term: term[0].clamps is not None)  # lookups last
    tokens, (height, width) = _count_tokens(terms), layout.sides
    dense = _count_tokens([term for term in terms if term[0].clamps is None])
    entries = height * width
    is_smaller = 0 < dense * height + tokens * width < entries
    is_faster = dense**2 * height + tokens**2 * width < _PRODUCTS_PER_ENTRY * entries
    is_precise = tokens <= _MOST_TOKENS or _only_looks_up(terms)
    is_worthwhile = entries >= _LEAST_ENTRIES and is_smaller and is_faster and is_precise
    return (layout, terms) if is_worthwhile else None


def _find_terms(
    atom: Atom, axes: tuple[int, ...], made_by: Mapping[Var, JaxprEqn]
) -> list[_Term] | None:
    """Return the products and lookups that add up to `atom`, or None if it holds anything else.

    `axes` says which of the gradient's axes each of its own becomes.
    """
    equation = _maker(atom, made_by)
    if equation is None:
        return None
    name, operands = equation.primitive.name, equation.invars
    if _is_cast(equation):
        return _find_terms(operands[0], axes, made_by)
    if name == "transpose":
        order = np.argsort(equation.params["permutation"])
        return _find_terms(operands[0], tuple(axes[i] for i in order), made_by)
    if name == "broadcast_in_dim":
        return [] if isinstance(operands[0], Literal) and not np.any(operands[0].val) else None
    if name == "dot_general":
        return _product_term(equation, axes)
    if name == "add_any":
        first, second = (_find_terms(operand, axes, made_by) for operand in operands)
    elif name == "scatter-add":
        first, second = _find_terms(operands[0], axes, made_by), _scatter_term(equation, axes)
    elif name == "dynamic_update_slice" and _find_terms(operands[0], axes, made_by) == []:
        return _slice_term(equation, axes)
    else:
        return None
    return None if first is None or second is None else first + second


def _product_term(equation: JaxprEqn, axes: tuple[int, ...]) -> list[_Term] | None:
    """Return the term for a product of two real arrays that has no batch axis."""
    summed, batched = equation.params["dimension_numbers"]
    if batched[0] or not all(map(_is_real, equation.invars)):
        return None
    remaining, sides = iter(axes), []
    for operand, token_axes in zip(equation.invars, summed, strict=True):
        kept = [axis for axis in range(len(_shape(operand))) if axis not in token_axes]
        sides.append(_Side(operand, tuple(token_axes), {next(remaining): axis for axis in kept}))
    return [(sides[0], sides[1])]


def _scatter_term(equation: JaxprEqn, axes: tuple[int, ...]) -> list[_Term] | None:
    """Return the term for `table[indices]`, if that takes whole rows along one axis."""
    (table, indices, rows), numbers = equation.invars, equation.params["dimension_numbers"]
    indexed, window = numbers.scatter_dims_to_operand_dims, numbers.update_window_dims
    if len(indexed) != 1 or indexed != numbers.inserted_window_dims:
        return None
    others = [axis for axis in range(len(axes)) if axis not in indexed]
    is_whole = [_shape(rows)[axis] for axis in window] == [_shape(table)[axis] for axis in others]
    if numbers.operand_batching_dims or not is_whole:
        return None
    clamps = equation.params["mode"] == jax.lax.GatherScatterMode.CLIP
    token_axes = tuple(axis for axis in range(len(_shape(rows))) if axis not in window)
    spanned = {axes[axis]: own for axis, own in zip(others, window, strict=True)}
    return [(_Side(indices, (), {axes[indexed[0]]: 0}, clamps), _Side(rows, token_axes, spanned))]


def _slice_term(equation: JaxprEqn, axes: tuple[int, ...]) -> list[_Term] | None:
    """Return the term for `table[index]`, with one index."""
    table, row, *starts = equation.invars
    cut = [axis for axis in range(len(axes)) if _shape(row)[axis] != _shape(table)[axis]]
    if len(cut) != 1 or _shape(row)[cut[0]] != 1:
        return None
    spanned = {axes[axis]: axis for axis in range(len(axes)) if axis not in cut}
    index = _Side(starts[cut[0]], (), {axes[cut[0]]: 0}, clamps=True)
    return [(index, _Side(row, tuple(cut), spanned))]


def _join_terms(
    layout: Layout, terms: list[_Term], operands: list[tuple[Any, Any]], dtype: DTypeLike
) -> Product | Rows:
    """Stack the tokens of all a parameter's uses, so that its norm has their cross terms."""
    height, width = layout.sides
    lefts, lookups, rights = [], [jnp.zeros(0, jnp.int32)], []
    for (left, right), (first, second) in zip(terms, operands, strict=True):
        rights.append(_as_matrix(right, jnp.asarray(second, dtype), width))
        if left.clamps is None:
            lefts.append(_as_matrix(left, jnp.asarray(first, dtype), height))
            continue
        indices = jnp.ravel(first).astype(jnp.int32)
        if left.clamps:
            indices = jnp.clip(indices, 0, height - 1)
        lookups.append(jnp.where((indices >= 0) & (indices < height), indices, -1))
    if not lefts:
        return Rows(jnp.concatenate(lookups), jnp.concatenate(rights), layout)
    return Product(
        jnp.concatenate(lefts), jnp.concatenate(lookups), jnp.concatenate(rights), layout
    )


def _as_matrix(side: _Side, array: jax.Array, width: int) -> jax.Array:
    """Return an operand with a row for each token."""
    order = [*side.token_axes, *(side.axes[axis] for axis in sorted(side.axes))]
    return array.transpose(order).reshape(-1, width)


def _count_tokens(terms: list[_Term]) -> int:
    return sum(math.prod(_shape(side.atom)[i] for i in side.token_axes) for _, side in terms)


def _only_looks_up(terms: list[_Term]) -> bool:
    return all(left.clamps is not None for left, _ in terms)


def _maker(atom: Atom, made_by: Mapping[Var, JaxprEqn]) -> JaxprEqn | None:
    return None if isinstance(atom, Literal) else made_by.get(atom)


def _is_cast(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "convert_element_type" and _is_real(equation.invars[0])


def _is_reshape(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "reshape" and equation.params["dimensions"] is None


def _is_real(atom: Atom) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.floating)  # type: ignore[attr-defined]


def _shape(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _inline_calls(program: ClosedJaxpr) -> ClosedJaxpr:
    """Return the same program, with the body of each jitted function in place of its call."""
    constants: dict[Var, Any] = {}
    equations: list[JaxprEqn] = []

    def inline(called: ClosedJaxpr, arguments: Sequence[Atom]) -> list[Atom]:
        # One body may be called twice, so each of its variables gets a new name.
        names: dict[Var, Atom] = dict(zip(called.jaxpr.invars, arguments, strict=True))
        for var, value in zip(called.jaxpr.constvars, called.consts, strict=True):
            names[var] = renamed = Var(var.aval)
            constants[renamed] = value

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

        for equation in called.eqns:
            if body := _body(equation):
                results = inline(body, read(equation.invars))
                names.update(zip(equation.outvars, results, strict=True))
            else:
                made = [Var(var.aval) for var in equation.outvars]
                equations.append(equation.replace(invars=read(equation.invars), outvars=made))
                names.update(zip(equation.outvars, made, strict=True))
        return read(called.jaxpr.outvars)

    results = inline(program, program.jaxpr.invars)
    flat = program.jaxpr.replace(constvars=list(constants), eqns=equations, outvars=results)
    return ClosedJaxpr(flat, list(constants.values()))


def _body(equation: JaxprEqn) -> ClosedJaxpr | None:
    """Return the program that takes an equation's place, or None if it stays."""
    if equation.primitive.name == "jit" and not equation.effects:
        return equation.params["jaxpr"]
    if equation.primitive.name != "conv_general_dilated" or jax.default_backend() != "cpu":
        return None

    def convolve(images: jax.Array, kernel: jax.Array) -> jax.Array:
        return equation.primitive.bind(images, kernel, **equation.params)

    # vmap turns each record's own kernel gradient into one grouped convolution, which a CPU runs
    # many times slower than a loop over the records.
    looped = jax.custom_batching.custom_vmap(convolve)

    @looped.def_vmap
    def for_each_record(_: int, is_batched: list[bool], *operands: jax.Array) -> Any:
        if all(is_batched):
            return jax.lax.map(lambda pair: convolve(*pair), operands), True
        return jax.vmap(convolve, [0 if each else None for each in is_batched])(*operands), True

    return jax.make_jaxpr(looped)(*(atom.aval for atom in equation.invars))


def _cut_short(program: ClosedJaxpr, wanted: list[Atom]) -> ClosedJaxpr:
    """Return the part of the program that computes `wanted`."""
    needed, kept = set(_variables(wanted)), []
    for equation in reversed(program.eqns):
        if equation.effects or needed.intersection(equation.outvars):
            needed.update(_variables(equation.invars))
            kept.append(equation)
    return ClosedJaxpr(program.jaxpr.replace(eqns=kept[::-1], outvars=wanted), program.consts)


def _count_numbers(program: ClosedJaxpr, parameter_leaves: int) -> tuple[int, int]:
    """Return how many numbers depend on the record, and how many others they are made from."""
    own, shared = set(program.jaxpr.invars[parameter_leaves:]), set()
    for equation in program.eqns:
        operands = set(_variables(equation.invars))
        if operands & own:
            own.update(equation.outvars)
            shared.update(operands - own)
    own.update(_variables(program.jaxpr.outvars))  # each record gets a copy of a constant result
    own_size, shared_size = (sum(math.prod(_shape(var)) for var in each) for each in (own, shared))
    return own_size, shared_size


def _variables(atoms: Sequence[Atom]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
