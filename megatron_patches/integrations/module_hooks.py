"""Hook into another team's objects in ways that can be undone, and that a copy of the model leaves behind."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


def is_a(thing: object, *class_names: str) -> bool:
    """`isinstance` by name, for the classes of libraries that we must not import."""
    return any(kind.__name__ in class_names for kind in type(thing).__mro__)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one object, which may hide a method of its class."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        if own.get(name) is value:  # or someone has wrapped it since, and still calls it
            del own[name]
            own.update(before)


class Hook:
    """A module hook that torch.compile does not trace, and that does nothing in a copy of the module.

    A deep copy is a reference model or an average of the weights: its tokens are not the step's.
    """

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self.function = function

    @torch.compiler.disable
    def __call__(self, *args: Any) -> None:
        if self.function is not None:
            self.function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()
