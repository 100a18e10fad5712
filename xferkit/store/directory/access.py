"""Who may use what a store holds. Records reveal what users wrote to a model.

The root directory's group gets what the root gives it, and other users get nothing, whatever the
umask. The root itself is never changed, since it may be a volume that holds other things too.
"""

import contextlib
import logging
import os
import stat
from pathlib import Path

from xferkit.store.directory import layout
from xferkit.store.directory.layout import Map, closing_fd

log = logging.getLogger("xferkit")

_KEEP = -1  # What `chown` takes for no change.


class Access:
    """Makes a store's files and folders. It gives the group nothing until `apply` has run."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._owner = self._group = _KEEP
        self._file_mode, self._folder_mode = 0o600, 0o700

    def apply(self, map_calls: Map) -> None:
        """Makes the store's folders, or brings them in line with the root. It lists no records,
        since a closed folder hides those that were written with a wider mode."""
        root = self._root
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._read_root()
        for name in layout.TOP_FILES:
            self.correct(root / name)
        for name, pattern in (("records", layout.FOLDER), ("ledgers", layout.LEDGER)):
            self.make_folder(root / name)
            if self._differs(os.stat(root / name)):
                inside = layout.listing(root / name, pattern)
                map_calls(self.correct, [root / name / one for one in inside])
                # The folder comes last, so that a process which dies here leaves the job to do.
                self.correct(root / name)
        self.make_folder(root / "drafts")
        self.correct(root / "drafts")
        if all(os.stat(one).st_mode & stat.S_IXOTH for one in (root, root / "records")):
            log.warning(
                "every user can reach the records in %s, and this process cannot change that. "
                "Run `chmod o= %s` as its owner, or mount it with a narrower mode.",
                *(root, root),
            )

    def create(self, path: Path | str, flags: int = os.O_WRONLY | os.O_EXCL) -> int:
        """Opens a file, which is made if it is absent."""
        fd = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, self._file_mode)
        with contextlib.suppress(OSError):  # Some file systems keep no modes.
            self._set(fd, self._owner)
        return fd

    def make_folder(self, path: Path | str) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, self._folder_mode)
            self.correct(path, is_new=True)

    def correct(self, path: Path | str, *, is_new: bool = False) -> None:
        """Leaves it as it is if it is absent, a link, or not this user's to change."""
        owner = self._owner if is_new else _KEEP
        with contextlib.suppress(OSError):
            if owner != _KEEP or self._differs(os.lstat(path)):
                with closing_fd(os.open(path, layout.READ)) as fd:
                    self._set(fd, owner)

    def _read_root(self) -> None:
        root, is_superuser = self._root.stat(), os.geteuid() == 0
        granted = root.st_mode & stat.S_IRWXG
        is_member = root.st_gid in (os.getegid(), *os.getgroups())
        if not (is_member or is_superuser or root.st_mode & stat.S_ISGID):
            granted = 0  # What this process makes would belong to another group.
        self._group = root.st_gid if granted else _KEEP
        self._file_mode, self._folder_mode = 0o600 | granted & 0o060, 0o700 | granted
        # A private file of the superuser's would lock out the user whose store this is.
        marker = layout.status(f"{self._root}/{layout.MARKER}") if is_superuser else None
        self._owner = marker.st_uid if marker and marker.st_uid != 0 else _KEEP

    def _mode_for(self, found: os.stat_result) -> int:
        return self._folder_mode if stat.S_ISDIR(found.st_mode) else self._file_mode

    def _differs(self, found: os.stat_result) -> bool:
        right_group = self._group in (_KEEP, found.st_gid)
        return not right_group or found.st_mode & 0o777 != self._mode_for(found)

    def _set(self, fd: int, owner: int) -> None:
        found = os.fstat(fd)
        mode, inherits_group = self._mode_for(found), found.st_mode & stat.S_ISGID
        if self._group not in (_KEEP, found.st_gid):
            try:
                os.fchown(fd, _KEEP, self._group)
                inherits_group = stat.S_ISGID  # This spares each file in a folder the same call.
            except OSError:
                mode &= stat.S_IRWXU
        if stat.S_ISDIR(found.st_mode):
            mode |= inherits_group
        if stat.S_IMODE(found.st_mode) != mode:
            os.fchmod(fd, mode)
        if owner != _KEEP and found.st_uid == 0:
            os.fchown(fd, owner, _KEEP)
