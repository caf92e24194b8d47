"""Errors that the user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Bad input; the message names the cause."""


class NotFinite(UserError):
    """A step that must be neither recorded nor saved."""

    def __init__(self, what: str, value: object, step: int) -> None:
        super().__init__(
            f"The {what} is {value} at step {step}; the step is not saved. If a resume repeats this, "
            "go on without its batch: idbal train RUN run.dir=NEW megatron.load=RUN "
            f"megatron.iterations_to_skip={step}, perhaps with an earlier megatron.ckpt_step or a lower "
            "megatron.lr."
        )


def unknown(kind: str, name: str, known: Iterable[str], *, prefix: str = "") -> UserError:
    """The error for a name that does not exist, with the nearest ones that do."""
    known = sorted(known)
    message = f"Unknown {kind} '{prefix}{name}'."
    if nearest := get_close_matches(name[:200], known, n=2, cutoff=0.6):
        message += " Did you mean " + " or ".join(f"'{prefix}{near}'" for near in nearest) + "?"
    elif 0 < len(known) <= 40:
        message += f" Choose from: {', '.join(known)}."
    return UserError(message)
