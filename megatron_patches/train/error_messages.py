"""Turn the error that ended a job into a line that says what happened, and judge whether it would recur."""

import errno
import os
import re
import shutil
import traceback
from pathlib import Path

from megatron_patches.errors import NotFinite, UserError
from megatron_patches.train.failure_notes import Kind
from megatron_patches.train.output import Output

RESUME = "The same command resumes from the last checkpoint."
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_NOT_FINITE = re.compile(r"Unexpected result .*message='found (NaN|Inf) in local (forward loss|grad)")

#: What CUDA and NCCL report, although the job is at fault. torch ends every CUDA error with advice on
#: "device-side assertions".
_OWN_FAULT = re.compile(
    r"out of memory|ALLOC_FAILED|device-side assert triggered|no kernel image|ncclInvalid(Usage|Argument)"
    r"|CUDA error: invalid (configuration )?argument|CUBLAS_STATUS_(NOT_SUPPORTED|INVALID_VALUE)"
)
_BAD_NODE = re.compile(
    r"CUDA (driver )?error|CUDA failure|ncclUnhandledCudaError|uncorrectable (ECC|NVLink)"
    r"|CUDA (driver initialization failed|unknown error)|Triton Error \[CUDA\]"
    r"|cuBLAS Error|CUDNN_STATUS_(EXECUTION_FAILED|INTERNAL)"
    r"|No CUDA GPUs are available|torch finds no usable GPU|This node has \d+ ranks and"
    r"|DataLoader worker \(pid.*(is killed by signal|exited unexpectedly)",
    re.IGNORECASE,
)
_TIMED_OUT = re.compile(r"Timed out waiting|collective operation timeout|wait timeout after")
_BAD_NETWORK = re.compile(
    r"(closed|reset) by peer|remote process exited|gloo.*(Broken pipe|Connection refused|pair closure)"
    r"|NCCL error|NCCL communicator was aborted|nccl(System|Internal|Remote)Error|Gloo connectFullMesh failed"
    r"|Dist(Network|Store|Backend)Error|The ranks have not met"
)
#: How a shared file system fails for a while.
_BAD_STORAGE = [
    os.strerror(code) for code in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN)
]


def kind_of(error: BaseException) -> Kind:
    """Whether another job would fail in the same way. An error that is not known here is taken to."""
    text = _messages(error)
    if isinstance(error, NotFinite) or _OWN_FAULT.search(text) or any(reason in text for reason in _NO_ROOM):
        return "permanent"
    if _BAD_NODE.search(text):
        return "node"
    if _BAD_NETWORK.search(text) or _TIMED_OUT.search(text) or any(reason in text for reason in _BAD_STORAGE):
        return "network"
    # The file server can keep the lock of a node that has died for some minutes.
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    return "network" if is_requeued and "is in use by another job" in text else "permanent"


def is_timeout(error: BaseException) -> bool:
    return bool(_TIMED_OUT.search(_messages(error)))


def _messages(error: BaseException) -> str:
    """The messages of an error and of those that led to it, without any line of source."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return "".join(line for link in chain for line in traceback.format_exception_only(link))


def cause_of(error: BaseException, output: Output, step: int) -> str:
    """The message for an error. `step` is the one that was being trained."""
    if isinstance(error, KeyboardInterrupt):
        return f"interrupted. {RESUME}"
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, SystemExit):
        return output.last_lines(3)
    details = "".join(traceback.format_exception(error))
    if found := _NOT_FINITE.search(details):  # Megatron's own message counts one step too many
        return str(NotFinite("loss" if found[2] == "forward loss" else "gradient", found[1], step))
    # torch's writers hide the system's error behind their own.
    full = output.path is not None and output.path.exists() and shutil.disk_usage(output.path).free == 0
    if reason := next((text for text in _NO_ROOM if text in details), _NO_ROOM[0] if full else None):
        return f"the run cannot be written: {reason}. Make room. {RESUME}"
    if isinstance(error, AssertionError) and not error.args:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"a check in {Path(frame.filename).name} has failed: {frame.line}"
    if isinstance(error, OSError) or output.path is not None or kind_of(error) != "permanent":
        return "".join(traceback.format_exception_only(error)).strip()
    return details
