"""A learner's parameters, and the trees that must be shaped like them."""

from typing import Any

import jax
import numpy as np

from relent._data import as_coordinates, is_list_of_numbers


def as_tree(data: Any, argument: str, like: Any = None) -> Any:
    """`data` as a pytree of arrays. A list of numbers is one array, and so is all of it if `like` is one."""
    if like is not None and jax.tree_util.treedef_is_leaf(jax.tree.structure(like)):
        return as_coordinates(data, argument)
    return jax.tree.map(lambda x: as_coordinates(x, argument), data, is_leaf=is_list_of_numbers)


def check_alike(tree: Any, like: Any, argument: str) -> None:
    """Refuse a `tree` whose structure or shapes differ from those of the learner's iterate `like`."""
    given, wanted = (jax.tree.map(np.shape, x) for x in (tree, like))
    structures: list[Any] = [jax.tree.structure(x) for x in (tree, like)]
    if structures[0] != structures[1] or given != wanted:
        raise ValueError(
            f"{argument} must be shaped like the iterate, {wanted}, not {given}. Batch with jax.vmap."
        )
