"""What kind of file system a store lies on."""

import fcntl
import os
from pathlib import Path

# Any other kind may be shared with other hosts, and is trusted with less.
_LOCAL_KINDS = frozenset(
    "bcachefs btrfs ext2 ext3 ext4 f2fs jfs overlay ramfs tmpfs xfs zfs".split()  # noqa: SIM905
)
_IN_PLACE_KINDS = _LOCAL_KINDS - {"bcachefs", "btrfs", "f2fs", "zfs"}


def mount_of(path: Path) -> Path:
    """The path need not exist."""
    path = Path(os.path.realpath(path))
    return next(one for one in (path, *path.parents) if os.path.ismount(one))


def is_local(path: Path) -> bool:
    """Whether only this kernel changes the file system, and `flock` works there."""
    return _is_one_of(_LOCAL_KINDS, path)


def overwrites_in_place(path: Path) -> bool:
    """Whether a file there is safe to map. Any other kind needs new blocks for each change, and on
    a full disk kills the process for that with SIGBUS."""
    return _is_one_of(_IN_PLACE_KINDS, path)


def _is_one_of(wanted: frozenset[str], path: Path) -> bool:
    existing = next(one for one in (path, *path.parents) if one.exists())
    try:
        fd = os.open(existing, os.O_RDONLY | os.O_NONBLOCK)
    except PermissionError:
        return True  # The store cannot be opened, and its own error will say so.
    try:
        fcntl.flock(fd, fcntl.LOCK_UN)
        number = Path(f"/proc/self/fdinfo/{fd}").read_text().partition("mnt_id:")[2].split()[:1]
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return False
    finally:
        os.close(fd)
    kinds = [line.partition(" - ")[2].split()[0] for line in mounts if line.split()[:1] == number]
    # A chroot hides the mount that holds its root.
    return wanted.issuperset(kinds)


def time_step(path: Path, on_network: bool) -> int:
    """The least difference between two times, in nanoseconds, that the file system keeps."""
    changed_at = path.stat().st_ctime_ns
    if changed_at % 10**9 == 0:
        return 10**9
    if not on_network:
        return 1
    # SMB keeps tenths of microseconds, which one time cannot show.
    return 10**6 if changed_at % 10**6 == 0 else 100
