"""Write docs/api.md from the docstrings: python docs/make_api.py"""

import dataclasses
import inspect
from pathlib import Path

import relent
from relent import bregman, gaussian, online, search
from relent._reweighting.verbs import Keywords

PAGE = Path(__file__).with_name("api.md")
# The methods of these classes serve the solvers, not users.
OPAQUE = (relent.Divergence, bregman.Regularizer, bregman.Domain, int, Exception)


def signature(item: object) -> str:
    """The parameters and their defaults, without annotations."""
    if not callable(item) or item in (relent.Status, relent.Solution, relent.Report, Keywords):
        return ""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values()]
    shown = [
        p
        if isinstance(p.default, int | float | str | None) or p.default is p.empty
        else p.replace(default=...)
        for p in parameters
    ]
    return str(inspect.Signature([p for p in shown if p.name != "self"])).replace("Ellipsis", "...")


def entry(name: str, item: object, level: int) -> list[str]:
    lines = [
        f"{'#' * level} `{name}{signature(item)}`",
        "",
        "```text",
        inspect.cleandoc(item.__doc__ or ""),
        "```",
        "",
    ]
    if inspect.isclass(item) and not issubclass(item, OPAQUE):
        owners = [base for base in item.__mro__ if base.__module__.startswith("relent")]
        fields = (
            {field.name for field in dataclasses.fields(item)} if dataclasses.is_dataclass(item) else set()
        )
        for member in dict.fromkeys(
            key for base in owners for key in vars(base) if key[0] != "_" and key not in fields
        ):
            value = inspect.getattr_static(item, member)
            if (inspect.isfunction(value) or isinstance(value, property)) and (
                text := inspect.getdoc(getattr(item, member))
            ):
                lines += [f"- `.{member}{signature(value)}`: {' '.join(text.split())}"]
        lines += [""] * (lines[-1] != "")
    return lines


def render() -> str:
    lines = ["# API reference", "", "Made from the docstrings by `python docs/make_api.py`.", ""]
    for module in (relent, gaussian, search, bregman, online):
        lines += [f"## `{module.__name__}`", "", inspect.getdoc(module) or "", ""]
        items = {name: getattr(module, name) for name in module.__all__} | (
            {"Keywords": Keywords} if module is relent else {}
        )
        for name, item in sorted(items.items(), key=lambda pair: inspect.isclass(pair[1])):
            lines += [] if inspect.ismodule(item) else entry(name, item, 3)
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render())
