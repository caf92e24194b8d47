"""Turn the error that ended a job into a line that says what happened and what to do."""

import errno
import os
import re
import shutil
import traceback
from pathlib import Path

from megatron_patches.errors import NotFinite, UserError
from megatron_patches.train.output import Output

_RESUME = "The same command resumes from the last checkpoint."
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_LOST_PEER = re.compile(r"(closed|reset) by peer|remote process exited|gloo.*Broken pipe")
_NOT_FINITE = re.compile(r"Unexpected result .*message='found (NaN|Inf) in local (forward loss|grad)")


class PeerDied(Exception):
    """Another rank has died. The argument is its number."""


def cause_of(error: BaseException, output: Output, step: int) -> str:
    """The message for an error. `step` is the one that was being trained."""
    if isinstance(error, KeyboardInterrupt):
        return f"interrupted. {_RESUME}"
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, SystemExit):
        return output.last_lines(3)
    details = "".join(traceback.format_exception(error))
    if isinstance(error, PeerDied) or _LOST_PEER.search(details):
        who = f"rank {error}" if isinstance(error, PeerDied) else "another rank"
        return f"{who} has stopped. If no rank gives a cause, one was killed, and the same command resumes."
    if found := _NOT_FINITE.search(details):  # Megatron's own message counts one step too many
        return str(NotFinite("loss" if found[2] == "forward loss" else "gradient", found[1], step))
    # torch's writers hide the system's error behind their own.
    full = output.path is not None and output.path.exists() and shutil.disk_usage(output.path).free == 0
    if reason := next((text for text in _NO_ROOM if text in details), _NO_ROOM[0] if full else None):
        return f"the run cannot be written: {reason}. Make room. {_RESUME}"
    if isinstance(error, AssertionError) and not error.args:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"a check in {Path(frame.filename).name} has failed: {frame.line}"
    if isinstance(error, OSError) or output.path is not None:
        return "".join(traceback.format_exception_only(error)).strip()
    return details
