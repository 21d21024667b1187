"""Makes what was written survive a power cut."""

import errno
import fcntl
import os

_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)


def sync(descriptor: int) -> None:
    """For a file or a folder. On macOS `fsync` leaves the data in the drive's cache, and `F_FULLFSYNC` does not."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            # Some file systems, such as network shares, have only fsync.
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(descriptor)
