"""States in `.npz` files.

Format 1 has an array for each leaf, named by its path in the state, and the three entries of `_header`.
Format 0 has only the leaves that `_IN_FORMAT_0` lists, in order, as `arr_0`, `arr_1` and so on.
"""

import os
import tempfile
from pathlib import Path
from typing import IO, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from relent._search.contextual import ContextualState
from relent._search.restarts import RestartsState
from relent._search.state import State

S = TypeVar("S", bound=State | RestartsState)
File = str | os.PathLike[str] | IO[bytes]

_VERSION = 1
_IN_FORMAT_0 = (
    *("mean", "best", "best_reward", "generation", "factor", "scale_path", "shape_path", "peak_entropy"),
    *("memory", "coefficients", "accuracy", "gain"),
)
# These have a row for each feature of the context, which a fresh `ContextualState` need not know.
_PER_FEATURE = ("gain", "scale_path", "shape_path")


def save(file: File, state: State | RestartsState) -> None:
    """Write `state` as named arrays in NumPy's `.npz` format, with a format version and without pickle.

    `file` is a binary file or a path, to which no suffix is added. An earlier file at that path is replaced
    only once the new one is whole.
    """
    arrays: dict[str, Any] = _header(state, "state") | jax.device_get(_named(state))
    if not isinstance(file, str | os.PathLike):
        np.savez(file, **arrays)
        return
    path = Path(file).resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        np.savez(whole := Path(folder, "state.npz"), **arrays)
        whole.replace(path)


def load(file: File, like: S) -> S:
    """The state that `save` wrote, or whose bare leaves were saved under relent 0.1.

    Args:
        file: A path or a binary file.
        like: A fresh state of the same search, which gives the structure of the parameters.

    Raises:
        ValueError: If the file does not fit `like`. The message names the field.

    >>> import io
    >>> from relent.search import Reps
    >>> file = io.BytesIO()
    >>> save(file, Reps().init([1, 2], 0.5))
    >>> load(io.BytesIO(file.getvalue()), like=Reps().init([0, 0], 1)).mean.tolist()
    [1.0, 2.0]
    """
    header, wanted = _header(like, "like"), _named(like)
    with np.load(file) as archive:
        stored = dict(archive)
    version = int(stored.get("format_version", 0))
    if version > _VERSION:
        raise ValueError(
            f"The file has format {version}, and this relent reads up to {_VERSION}. Upgrade it."
        )
    if version == 0:
        stored = header | _from_format_0(stored, like)
    for name in ("kind", "population"):
        if (found := stored.get(name)) != header[name]:
            raise ValueError(f"The file's {name} is {found}, but that of like is {header[name]}.")
    if unmatched := sorted((stored.keys() - header.keys()) ^ wanted.keys()):
        holder = "like" if unmatched[0] in wanted else "the file"
        raise ValueError(f"Only {holder} has {unmatched[0]}. Make like as the saved search was started.")
    is_open = isinstance(like, ContextualState) and not like.gain.size
    leaves = [
        _fitted(name, stored[name], leaf, is_open and name in _PER_FEATURE) for name, leaf in wanted.items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _header(state: Any, argument: str) -> dict[str, Any]:
    if not isinstance(state, State | RestartsState):
        raise TypeError(
            f"{argument} must be the state of a search, such as result.state, not {type(state).__name__}."
        )
    own = state.current if isinstance(state, RestartsState) else state
    return {"format_version": _VERSION, "kind": type(state).__name__, "population": own.population or 0}


def _named(state: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path)[1:]: leaf for path, leaf in jax.tree.leaves_with_path(state)}


def _from_format_0(stored: dict[str, np.ndarray], like: State | RestartsState) -> dict[str, Any]:
    """The bare leaves by name. The fields that they lack start as in `like`, and floats may be widened."""
    if stored.keys() != {f"arr_{index}" for index in range(len(stored))}:
        raise ValueError(
            f"The file has no format_version, and its arrays {sorted(stored)} are not bare leaves."
        )
    if isinstance(like, RestartsState):
        raise ValueError(
            "The file holds bare leaves, which have no restarts. Make like with the strategy alone."
        )
    named = _named(like)
    paths = (path for path, _ in jax.tree.leaves_with_path(like))
    old = [name for name, path in zip(named, paths, strict=True) if path[0].name in _IN_FORMAT_0]
    if len(stored) != len(old):
        beyond = f"lacks {old[len(stored)]}" if len(stored) < len(old) else f"goes on after {old[-1]}"
        raise ValueError(
            f"The file has {len(stored)} leaves where like needs {len(old)}: it {beyond}. Make like with the "
            "strategy and the parameters that were saved."
        )
    for index, name in enumerate(old):
        leaf, dtype = stored[f"arr_{index}"], named[name].dtype
        named[name] = leaf.astype(dtype) if leaf.dtype.kind == dtype.kind and leaf.dtype < dtype else leaf
    return named


def _fitted(name: str, stored: np.ndarray, like: Any, any_rows: bool) -> jax.Array:
    shape = (*like.shape[:-2], *stored.shape[-2:-1], like.shape[-1]) if any_rows else like.shape
    if stored.shape != shape or stored.dtype.name != like.dtype.name:
        raise ValueError(
            f"The file's {name} is {stored.dtype.name} of shape {stored.shape}, but that of like is "
            f"{like.dtype.name} of shape {like.shape}."
        )
    return jnp.array(stored.astype(like.dtype))
