"""Reading files that are too large to stay in the system's page cache."""

import errno
import os
from typing import Any

from qpipe.support import machine


def fits_page_cache(size: int) -> bool:
    """If not, a second pass finds little of the first, which has only pushed everything else out."""
    return size <= machine.free_memory() // 2


def read_into(handle: int, buffer: Any, offset: int, cache: bool) -> int:
    """Fill a byte buffer as far as the file goes, and return the count.

    Without `cache`, pages that are in memory are used and others are not kept. Reusing a few pages is several times
    faster than claiming new ones, in a virtual machine above all.
    """
    view, done, flags = memoryview(buffer), 0, 0 if cache else machine.DONT_CACHE
    while done < len(view):
        try:
            count = os.preadv(handle, [view[done:]], offset + done, flags)
        except OSError as error:
            if not flags or error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise
            flags = 0  # an older kernel, or a file system without it
            continue
        if not count:
            break
        done += count
    return done
