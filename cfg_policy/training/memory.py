"""glibc hands freed memory back to the kernel, and a training step on a CPU then spends up to half of its
time faulting the same pages in again."""

import ctypes
import platform

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # mallopt's parameters
# Where glibc's own adjustment of them would end. It stops adjusting once either is set.
USUALLY_KEPT, LARGEST_KEPT_BLOCK = 64 * 2**20, 32 * 2**20
MOST_KEPT = 2**30


def keep_freed_memory(keep: bool) -> None:
    """Keep up to 1 GiB for the next step, or hand it back."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
        libc.mallopt(TRIM_THRESHOLD, MOST_KEPT if keep else USUALLY_KEPT)
        libc.malloc_trim(0)
