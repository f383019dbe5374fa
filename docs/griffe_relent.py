"""Tells mkdocstrings which paragraphs are doctests, which classes records, and which methods for users."""

import re

import griffe

DOCTEST = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)
RECORDS = {"pytree", "record", "NamedTuple"}
# Users pass these to the solvers, which call all their methods but `FOR_USERS`.
OPAQUE = {"Divergence", "Regularizer", "Domain"}
FOR_USERS = {"__init__", "value", "gradient"}


class Relent(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Fence doctests, which Markdown would take for quotations."""
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        """Present a record as the dataclass that it is, so that it gets a signature."""
        marks = {str(mark) for mark in (*cls.bases, *(decorator.value for decorator in cls.decorators))}
        if marks & RECORDS:
            options = [griffe.ExprKeyword("kw_only", str("record" in marks))]
            dataclass = griffe.ExprCall(griffe.ExprName("dataclasses.dataclass"), options)
            cls.decorators.append(griffe.Decorator(dataclass, lineno=None, endlineno=None))
        for field in cls.attributes.values():
            if isinstance(field.value, griffe.ExprCall) and str(field.value.function) == "static":
                field.value = next((k.value for k in field.value.arguments if k.name == "default"), None)

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        if OPAQUE & {base.name for base in (cls, *cls.mro())}:
            for name, member in cls.members.items():
                if name not in FOR_USERS:
                    member.docstring = None
