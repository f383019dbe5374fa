"""A progress bar for a compiled loop. It is the library's only host callback, and is made on request."""

import sys

import jax
from jax import Array

_WIDTH = 40


def show_progress(done: Array, total: int) -> None:
    """Redraw the bar on standard error if `done` of `total` generations makes it longer."""

    def draw(count: Array) -> None:
        bar = "#" * (int(count) * _WIDTH // total)
        end = "\n" if count == total else ""
        print(f"\r[{bar:<{_WIDTH}}] {count}/{total} generations", end=end, file=sys.stderr, flush=True)

    due = (done % max(1, total // _WIDTH) == 0) | (done == total)
    jax.lax.cond(due, lambda: jax.debug.callback(draw, done), lambda: None)
