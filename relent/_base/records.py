"""Frozen dataclasses that are pytrees."""

import dataclasses
import json
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax

T = TypeVar("T")


def static(**options: Any) -> Any:
    """Declare a hashable field that belongs to the tree's structure, so that `jit` specializes on it."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree node."""
    return _register(cls, kw_only=False)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
def record(cls: type[T]) -> type[T]:
    """`pytree`, built by keyword only, so that no two arrays can change places."""
    return _register(cls, kw_only=True)


class Portable(tuple):
    """The base of a `record` that users store. flax takes it as a named tuple, and `jax.export` by name."""

    _fields: ClassVar[tuple[str, ...]]

    def __new__(cls, **fields: Any) -> Self:
        return tuple.__new__(cls, map(fields.get, cls._fields))

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), vars(self)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self._fields)})"
        )


def _register(cls: type[T], kw_only: bool) -> type[T]:
    """Rebuilding a node does not call `__init__`.

    `jax.tree_util.register_dataclass` is avoided: it can give classes of the same shape equal tree
    structures, and `jit` then runs one class's code for another.
    """
    own_repr, own_eq = cls.__repr__ is not object.__repr__, cls.__eq__ is not object.__eq__
    generated = {"init": "__init__" not in vars(cls), "repr": not own_repr, "eq": not own_eq}
    cls = dataclasses.dataclass(frozen=True, kw_only=kw_only, **generated)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in fixed]
    keys = [jax.tree_util.GetAttrKey(name) for name in traced]

    children_of, structure_of = _getter(traced), _getter(fixed)
    names, is_portable = (*traced, *fixed), issubclass(cls, Portable)

    def flatten(node: T) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return children_of(node), structure_of(node)

    def flatten_with_keys(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        children, structure = flatten(node)
        return list(zip(keys, children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Any) -> T:
        values = *children, *structure
        node = tuple.__new__(cls, values) if is_portable else object.__new__(cls)  # type: ignore[type-var]
        vars(node).update(zip(names, values, strict=True))
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    if is_portable:
        cls._fields = names  # type: ignore[attr-defined]
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"relent.{cls.__name__}",
            serialize_auxdata=lambda structure: json.dumps(structure).encode(),
            deserialize_auxdata=lambda data: tuple(json.loads(data)),
        )
    return cls


def _getter(names: list[str]) -> Callable[[Any], tuple[Any, ...]]:
    """A function that gives these attributes as a tuple. It runs several times in every small call."""
    if len(names) == 1:
        return lambda node: (getattr(node, names[0]),)
    return operator.attrgetter(*names) if names else lambda _: ()


def select(condition: jax.Array, chosen: T, otherwise: T) -> T:
    """`jnp.where` on every leaf of two trees of the same structure."""
    return jax.tree.map(lambda a, b: jax.numpy.where(condition, a, b), chosen, otherwise)
