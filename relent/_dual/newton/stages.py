"""A direct search, and a careful one for targets that disagree with the table only by rounding.

The careful search leaves out dependent columns and checks them afterwards, and it moves a target that is
just outside what the samples reach to the inside.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from relent._base import iterate, record, select, when
from relent._dual.newton.edge import FULL_MOVE, Move, clear_certificate, is_on_edge, move_inside
from relent._dual.newton.iterate import Result, TableProblem
from relent._dual.newton.redundancy import Redundancy, find_redundancy
from relent._dual.options import Options, Stage

M = TypeVar("M")


@record
class Found(Generic[M]):
    """A search's `result` and `memo`.

    Attributes:
        noise: For each column, the rounding within which the search took variation for none.
        on_edge: Whether the target lies on the edge of what the samples reach.
    """

    result: Result
    memo: M
    noise: Array
    on_edge: Array


@record
class _Round(Generic[M]):
    """The last search, the `moving` columns of the next, and the `move` of its target. Round 0 is direct."""

    result: Result
    memo: M
    redundancy: Redundancy
    moving: Array
    move: Move
    number: Array
    going: Array


def in_stages(
    problem: TableProblem,
    options: Options,
    active: Array,
    wanted: Array,
    search: Callable[[TableProblem, Array, Array], tuple[Result, M]],
) -> Found[M]:
    """`search(problem, columns, careful)`: directly, and with care unless that gives a sure answer."""
    zero, no = jnp.zeros_like(problem.goal.lower), jnp.array(False)
    if options.stage is Stage.DIRECT:
        result, memo = search(problem, active, no)
        result = replace(result, certificate=clear_certificate(problem, options, result))
        noise, on_edge = (
            options.noise.spacing * result.iterate.magnitude,
            is_on_edge(problem, options, result, False),
        )
        return Found(result=result, memo=memo, noise=noise, on_edge=on_edge)

    # Compiled apart, so that it is traced once for its shapes and for the loop.
    search = jax.jit(search)
    result, memo = jax.tree.map(jnp.zeros_like, search(problem, active, no))
    first = _Round(
        result=result,
        memo=memo,
        redundancy=Redundancy(dependent=zero != 0, projector=jnp.diag(zero), scale=zero, noise=zero),
        moving=active,
        move=Move(target=problem.goal, size=jnp.int32(0), made=no, on_edge=no, proved=~no),
        number=jnp.int32(options.stage is Stage.CAREFUL),
        going=~no,
    )
    again = functools.partial(_round, problem, options, active, wanted, search)
    last = iterate(lambda last: last.going, again, first)
    return _conclude(problem, options, active, last)


def _conclude(problem: TableProblem, options: Options, active: Array, last: _Round[M]) -> Found[M]:
    reduced, careful, result = jnp.any(last.moving != active), last.number > 1, last.result
    here = select(reduced, last.redundancy.least_norm(result.iterate), result.iterate)
    result = replace(
        result, iterate=here, converged=result.converged & ~(reduced & options.noise.hides_direction)
    )
    noise = jnp.where(
        careful, jnp.where(reduced, last.redundancy.noise, 0), options.noise.spacing * here.magnitude
    )
    on_edge = last.move.on_edge | is_on_edge(problem, options, result, careful)
    return Found(result=result, memo=last.memo, noise=noise, on_edge=on_edge)


def _round(
    problem: TableProblem,
    options: Options,
    active: Array,
    wanted: Array,
    search: Callable[[TableProblem, Array, Array], tuple[Result, M]],
    last: _Round[M],
) -> _Round[M]:
    """One search. If a column that was left out misses its target, the next has it, and finds the proof."""
    careful, posed = last.number > 0, replace(problem, goal=last.move.target)
    redundancy = when(
        last.number == 1, lambda: find_redundancy(problem, active, options.noise.spacing), last.redundancy
    )
    moving = jnp.where(last.number == 1, active & ~redundancy.dependent, last.moving)
    result, memo = search(posed, moving, careful & wanted)

    clear = clear_certificate(posed, options, result)
    unsure = ~careful & wanted & ~result.converged & ~jnp.any(clear != 0)
    result = replace(result, certificate=jnp.where(careful, result.certificate, clear))
    missed = jnp.any(moving != active) & result.converged
    missed &= ~redundancy.agrees(options, posed.goal, result.iterate)
    unmoved = replace(last.move, made=jnp.array(False), proved=jnp.array(True))
    may_move = careful & result.is_refuted & (last.move.size < FULL_MOVE)
    move = when(may_move, lambda: move_inside(posed, options.noise, result, last.move), unmoved)
    return _Round(
        result=replace(result, certificate=jnp.where(move.proved, result.certificate, 0)),
        memo=memo,
        redundancy=redundancy,
        moving=jnp.where(missed, active, moving),
        move=move,
        number=last.number + 1,
        going=unsure | missed | move.made,
    )
