"""The rules for storage that must take note of a record's use. Those that fill a store to see what
it evicts are in `storage_capabilities`."""

import os
import time
from collections.abc import Callable

import xferkit
from xferkit_conformance.failures import Failure, Skip, expect
from xferkit_conformance.rule import rule
from xferkit_conformance.suites.relay import relayed
from xferkit_conformance.suites.storage_client import Client
from xferkit_conformance.suites.storage_listing import Lister
from xferkit_conformance.trial import Trial

_SIZE = 5000
_PAUSE = 0.1
# The longer ones are for a host so busy that the uses came too far apart.
_TTLS = (1.5, 6.0)


def _has_touch(trial: Trial, client: Client) -> bool:
    return any(trial.offers(client.storage, one) for one in (xferkit.Evicting, xferkit.Touching))


@rule("storage.touch", needs=xferkit.Touching)
def touch(trial: Trial) -> None:
    """`touch` reaches the back end, changes no record, and makes none."""
    writer, (stored, absent), data = Client(trial), trial.names(2), trial.data(_SIZE)
    writer.put({stored: data})
    observe: Callable[[], object]
    try:
        relay, client = relayed(trial)
        observe = relay.requests
    except Skip:
        if not (directories := trial.setup.area.directories):
            raise
        client, observe = Client(trial), lambda: _times_in(directories)
    before = observe()

    def is_noticed() -> bool:
        client.storage.touch([absent, stored])
        return observe() != before

    trial.eventually(is_noticed, "touch() never reached the back end", _PAUSE)
    writer.expect({stored: data, absent: None}, "after touch()")


def _times_in(directories: tuple[str, ...]) -> dict[str, tuple[int, int]]:
    found = {}
    for directory in directories:
        for folder, _, files in os.walk(directory):
            for path in (os.path.join(folder, file) for file in files):
                status = os.lstat(path)
                found[path] = status.st_ctime_ns, status.st_atime_ns
    return found


@rule("storage.uses-listed", needs=xferkit.Listing)
def uses_listed(trial: Trial) -> None:
    """In storage that has `touch`, a record's listed time is that of its last use. `ttl` goes by
    it."""
    writer, client, (used, unused) = Client(trial), Lister(trial), trial.names(2)
    if not _has_touch(trial, client):
        raise Skip("needs the capability Evicting or Touching")
    for name in (used, unused):
        writer.put({name: trial.data(_SIZE)})

    def is_newer() -> bool:
        client.storage.touch([used])
        times = {name: used_at for name, (_, used_at) in client.listed([used, unused]).items()}
        expect(len(times) == 2, "pages() left out a record")
        later, earlier = times[used], times[unused]
        if later is None or earlier is None:
            raise Skip("needs a server or a store that lists times")
        return later > earlier + _PAUSE

    trial.eventually(is_newer, "touch() did not move the time that pages() gives", _PAUSE)


@rule("storage.uses-renew", needs=xferkit.Expiring)
def uses_renew(trial: Trial) -> None:
    """A record that is touched or written again outlives its `ttl`."""
    for ttl in _TTLS:
        if _renewal_holds(trial, ttl):
            return
    raise Failure(f"it could not use a record twice within {_TTLS[-1] / 2:g} s")


def _renewal_holds(trial: Trial, ttl: float) -> bool:
    """Uses records until a younger one has expired. False if that proved nothing."""
    client, data = Client(trial), trial.data(_SIZE)
    client.storage.expire_after(ttl)
    touched, rewritten, unused = trial.names(3)
    in_use = {rewritten: "written again"} | (
        {touched: "touched"} if _has_touch(trial, client) else {}
    )
    turns = [time.monotonic()]
    client.put(dict.fromkeys(in_use, data))
    client.put({unused: data})
    while True:
        turns.append(time.monotonic())
        if touched in in_use:
            client.storage.touch([touched])
        younger_is_left, *left = client.contains([unused, *in_use])
        if time.monotonic() - turns[-2] > ttl / 2:
            return False
        for is_left, how in zip(left, in_use.values(), strict=True):
            expect(is_left, f"a record expired, although it was {how} all the time")
        if not younger_is_left:
            return True
        expect(turns[-1] - turns[0] < 2 * ttl + 2, "a record that was never used did not expire")
        client.put({rewritten: data})
        time.sleep(_PAUSE)
