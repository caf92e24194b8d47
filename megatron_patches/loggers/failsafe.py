"""Let training go on when a dashboard's service fails."""

import contextlib
from collections.abc import Callable
from typing import Any


class Failsafe:
    """Guards objects. After the first error in any of them it says so, and their methods do nothing."""

    def __init__(self, name: str, say: Callable[[str], None]) -> None:
        self.name, self.say = name, say
        self.has_failed = False

    def around(self, target: Any) -> Any:
        return _Guarded(target, self)

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.has_failed:
            return None
        try:
            return method(*args, **kwargs)
        except Exception as error:
            self.has_failed = True
            with contextlib.suppress(OSError):
                # Not the error's own text, which can quote a key.
                self.say(
                    f"{self.name} has failed ({type(error).__name__}). Training goes on without it, "
                    "and the run folder keeps every step."
                )
            return None


class _Guarded:
    def __init__(self, target: Any, failsafe: Failsafe) -> None:
        self._target, self._failsafe = target, failsafe

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if not callable(value) or isinstance(value, type):
            return value
        return lambda *args, **kwargs: self._failsafe.call(value, *args, **kwargs)
