"""Samples spread over four devices give the single-device answer, and only small sums cross between them."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import relent
from tests.devices.calls import CALLS, data


def mesh_of(kind):
    return jax.make_mesh(
        (4,), ("samples",), axis_types=(AxisType.Auto if kind == "auto" else AxisType.Explicit,)
    )


def with_gradient(function):
    def loss(*args):
        output = function(*args)
        return jnp.sum(output**2), output

    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))


@functools.cache
def on_one_device(name):
    return jax.tree.leaves(with_gradient(CALLS[name])(*data()))


def assert_only_small_sums(program, most):
    assert not re.search("all-gather|all-to-all|collective-permute", program)
    results = re.findall(r"= (.*?) all-reduce(?:-start)?\(", program)
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]*)\]", result)]
    assert 0 < max(math.prod(int(size) for size in shape.split(",") if size) for shape in shapes) <= most


@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
@pytest.mark.parametrize(
    "name",
    ["maximize", *(pytest.param(name, marks=pytest.mark.slow) for name in CALLS if name != "maximize")],
)
def test_sharded_samples(name, kind):
    mesh, function = mesh_of(kind), CALLS[name]
    if kind == "manual":
        local = functools.partial(function, axis_name="samples")
        function = jax.shard_map(local, mesh=mesh, in_specs=P("samples"), out_specs=P("samples"))
    args = jax.device_put(data(), NamedSharding(mesh, P("samples")))
    compiled = with_gradient(function).lower(*args).compile()
    assert_only_small_sums(compiled.as_text(), 5 * 5)
    for found, expected in zip(jax.tree.leaves(compiled(*args)), on_one_device(name), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-11)


@pytest.mark.parametrize("name", ["solve", "columns"])
@pytest.mark.slow
def test_long_arrays_sharded_inside_jit_are_not_gathered(name):
    rows = NamedSharding(mesh_of("auto"), P("samples"))
    function = jax.jit(lambda *args: CALLS[name](*jax.lax.with_sharding_constraint(args, rows)))
    assert_only_small_sums(function.lower(*data(200_004)).compile().as_text(), 16)


@pytest.mark.parametrize("kind", ["auto", "manual"])
def test_a_batch_of_problems_can_be_sharded_instead(kind):
    mesh, rewards = mesh_of(kind), data()[0].reshape(8, 8)
    function = batch = jax.vmap(
        lambda row: relent.maximize(row, 0.3).weights + relent.temper(row, 0.6).weights
    )
    if kind == "manual":
        function = jax.shard_map(batch, mesh=mesh, in_specs=P("samples"), out_specs=P("samples"))
    found = jax.jit(function)(jax.device_put(rewards, NamedSharding(mesh, P("samples"))))
    np.testing.assert_allclose(found, batch(rewards), rtol=1e-10)


def test_a_vmap_axis_serves_as_axis_name():
    rewards = data(1200)[0]
    split = jax.vmap(lambda part: relent.maximize(part, 0.3, axis_name="parts").weights, axis_name="parts")
    np.testing.assert_allclose(split(rewards.reshape(4, -1)).ravel(), relent.maximize(rewards, 0.3).weights)


@pytest.mark.parametrize("divergence", [relent.KL(), relent.Bounded(relent.Alpha(3), 0, 1 + data()[2])])
def test_every_field_under_set_mesh(divergence):
    def solve(table, divergence):
        return relent.solve(table, jnp.full(3, 0.2), divergence=divergence)[:8]

    table = data()[1]
    expected = solve(table, divergence)
    with jax.set_mesh(mesh_of("explicit")):
        found = jax.jit(solve)(jax.device_put(table, P("samples")), divergence)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-11)


@pytest.mark.parametrize("row", [3, 9000])
def test_a_nan_base_weight_on_any_shard_is_invalid(row):
    mesh = jax.make_mesh((4,), ("samples",), axis_types=(jax.sharding.AxisType.Auto,))
    arrays = np.ones((10_000, 2)), np.where(np.arange(10_000) == row, np.nan, 1)
    table, base = jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("samples")))
    solution = relent.tilt(table, [0.5, 0], base_weights=base, on_failure="nan")
    assert solution.status == relent.Status.INVALID_INPUT.value
