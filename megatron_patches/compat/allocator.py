"""Let glibc's allocator reuse the memory of freed tensors, as torch's caching allocator does on a GPU."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Keep up to 512 MiB of freed memory. By default glibc returns it after every micro-batch.

    The next one then has a page fault for each page of its activations.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)
