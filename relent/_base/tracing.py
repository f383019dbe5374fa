"""Telling traced values from concrete ones.

Neither `jax` nor `jax.extend` offers the two names that are taken from `jax.core` here.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
from jax.core import Tracer, eval_context
from jax.extend.core import ClosedJaxpr, get_opaque_trace_state, jaxpr_as_fun

T = TypeVar("T")


def is_tracer(x: object) -> bool:
    """Whether `x` stands for an array inside one of JAX's transformations."""
    return isinstance(x, Tracer)


def is_traced(tree: Any) -> bool:
    """Whether any leaf is a tracer."""
    return any(isinstance(x, Tracer) for x in jax.tree.leaves(tree))


def concrete(tree: T) -> T:
    """`tree` without the tracers of `grad`, which hold their values. Other tracers give None."""
    return jax.tree.map(lambda x: x.to_concrete_value() if isinstance(x, Tracer) else x, tree)


def holds_tracer(items: Sequence[Any]) -> bool:
    """`is_traced` for nested lists, which may be millions of numbers long."""
    kinds = set(map(type, items))
    if any(issubclass(kind, Tracer) for kind in kinds):
        return True
    return bool(kinds & {list, tuple}) and any(holds_tracer(x) for x in items if isinstance(x, list | tuple))


def eagerly() -> AbstractContextManager[None]:
    """A context in which calls on concrete arguments run at once, even inside the caller's `jit`.

    `jax.ensure_compile_time_eval` would also fold the constants of what is traced inside, one at a time.
    """
    return eval_context()


def is_transformed() -> bool:
    """Whether this call runs inside `jit`, `vmap`, `grad` or another of JAX's transformations."""
    state = get_opaque_trace_state()
    with eagerly():
        return state != get_opaque_trace_state()


def without_closure(function: Callable[..., Any], *arguments: Any) -> tuple[Callable[..., Any], list[Any]]:
    """`function` with what it captures as a first argument, and that argument.

    `jax.closure_convert` leaves integers and keys captured, which then leak from a derivative rule.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    program = traced.jaxpr

    def closed(captured: list[Any], *arguments: Any) -> Any:
        outputs = jaxpr_as_fun(ClosedJaxpr(program, captured))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return closed, list(traced.consts)
