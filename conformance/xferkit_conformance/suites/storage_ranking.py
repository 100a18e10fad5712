"""The rules for storage that lets callers say what goes first, and what stays."""

import time
from collections.abc import Sequence

import xferkit
from xferkit_conformance.failures import expect
from xferkit_conformance.rule import rule
from xferkit_conformance.suites.storage_capabilities import FIT, fill
from xferkit_conformance.suites.storage_client import Client
from xferkit_conformance.trial import Trial

# Longer than any rule takes.
_LONG = 3600.0


class Ranker(Client):
    def fill(self, count: int) -> None:
        fill(self._trial, self, count)

    def mark_spare(self, names: Sequence[str]) -> None:
        self.storage.mark_spare(names)

    def retain(self, names: Sequence[str], seconds: float, share: float) -> None:
        self.storage.retain(names, seconds, share)


def _first_evicted(trial: Trial, client: Client, names: Sequence[str]) -> set[str]:
    """Writes other records until some of these are gone, and gives those."""
    for _ in range(2 * FIT):
        fill(trial, client, 1)
        found = zip(names, client.contains(names), strict=True)
        if gone := {name for name, there in found if not there}:
            return gone
    return set()


@rule("storage.spare-first", needs=xferkit.Ranking, fills=True)
def spare_first(trial: Trial) -> None:
    """Records that any process has marked spare go first, the last name ahead of the others."""
    client, peer = Ranker(trial), trial.peer(Ranker)
    names = fill(trial, client, FIT // 2)
    spare = names[-6:]
    peer.mark_spare([*spare, *trial.names(1)])
    gone = _first_evicted(trial, client, names)
    expect(gone and gone <= set(spare), "an ordinary record was evicted before a spare one")
    expect(spare[0] not in gone, "the first of the spare names was evicted before the last")


@rule("storage.spare-ends", needs=xferkit.Ranking, fills=True)
def spare_ends(trial: Trial) -> None:
    """A mark ends when another process touches the record, and when its marker is killed."""
    client, peer, doomed = Ranker(trial), trial.peer(Ranker), trial.peer(Ranker)
    *_, touched, orphan = names = fill(trial, client, FIT // 2)
    peer.mark_spare([touched])
    doomed.mark_spare([orphan])
    client.storage.touch([touched])
    doomed.kill()
    time.sleep(0.5)
    gone = _first_evicted(trial, client, names)
    expect(touched not in gone, "a record stayed spare after it was touched")
    expect(orphan not in gone, "a record stayed spare after its marker was killed")


@rule("storage.retain", needs=xferkit.Ranking, fills=True)
def retain(trial: Trial) -> None:
    """A retained record is not evicted, even if marked spare, until it is released or its time
    runs out. It can be deleted."""
    client, peer = Ranker(trial), trial.peer(Ranker)
    kept, released, brief, deleted = names = fill(trial, client, 4)
    peer.retain([*names, *trial.names(1)], _LONG, 0.5)
    peer.retain([released], 0, 0.5)
    peer.retain([brief], 0.01, 0.5)
    client.mark_spare([kept])
    client.delete([deleted])
    expect(client.contains([deleted]) == [False], "a retained record outlasted its delete")
    time.sleep(0.2)
    fill(trial, client, 2 * FIT)
    expect(client.contains([kept]) == [True], "a retained record was evicted")
    expect(client.contains([released]) == [False], "a released record was never evicted")
    expect(client.contains([brief]) == [False], "a record was retained beyond its time")


@rule("storage.retain-bound", needs=xferkit.Ranking, fills=True)
def retain_bound(trial: Trial) -> None:
    """All processes together retain no more than the share. Earlier calls give way, tail first."""
    client, peer = Ranker(trial), trial.peer(Ranker)
    many, few = fill(trial, client, FIT // 2), fill(trial, client, 2)
    peer.retain(many, _LONG, 0.25)
    client.retain(few, _LONG, 0.25)
    fill(trial, client, 2 * FIT)
    there = client.contains(few + many)
    expect(sum(there) <= FIT // 4, f"{sum(there)} MiB are retained, of a share of {FIT // 4} MiB")
    expect(all(there[:2]), "one caller's retained records kept another's out")
    expect(there[2] and there == sorted(there, reverse=True), "a head gave way before its tail")


@rule("storage.pressure", needs=xferkit.Ranking, fills=True)
def pressure(trial: Trial) -> None:
    """`pressure` tells a full store, and counts the live processes that have used it."""
    client, peer = Ranker(trial), trial.peer(Ranker)
    fill(trial, client, 1)
    peer.fill(1)
    ask = client.storage.pressure
    expect(not ask().is_full, "a store that is nearly empty says that it is full")
    trial.eventually(lambda: ask().users == 2, "two processes have written, but users is not 2")
    peer.fill(FIT + 2)
    expect(ask().is_full, "a store that has just evicted says that it is not full")
    peer.kill()
    trial.eventually(lambda: ask().users == 1, "a killed process still counts as a user")
