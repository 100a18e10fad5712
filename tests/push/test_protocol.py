"""The two tables by themselves, with no sockets, threads or clock."""

import itertools
from collections import Counter

import pytest

from tests.push.simulation import PAGE, TIMEOUT, World
from xferkit import DeadlineExceeded, Region
from xferkit.push import machine, receiver, sender
from xferkit.push import messages as m
from xferkit.push.arenas import Arena, Arenas
from xferkit.push.sender import Outcome, State, Transfer
from xferkit.runtime.pool import Pool

TABLES = (sender.TRANSFER, sender.SHARD, receiver.ENTRY)
KIND = m.Kind("uint8", (PAGE,))


def test_in_any_world_no_slot_has_two_owners_and_every_transfer_ends_once(monkeypatch):
    taken, after = set(), machine.Transitions.after

    def note(table, state, event):
        taken.add((table, state, event))
        return after(table, state, event)

    monkeypatch.setattr(machine.Transitions, "after", note)
    endings = Counter()
    for seed in range(60):
        try:
            endings += explore(seed)
        except Exception as error:
            error.add_note(f"Repeat it with explore({seed}).")
            raise
    assert taken == {(table, *row) for table in TABLES for row in table._next}
    assert min(endings[state] for state in (State.DONE, State.CANCELLED, State.FAILED)) > 50


def test_those_worlds_catch_a_receiver_that_frees_a_slot_at_its_deadline(monkeypatch):
    end = Arenas.end
    monkeypatch.setattr(Arenas, "end", lambda self, grant, doubt: end(self, grant, doubt=False))
    with pytest.raises(AssertionError, match=r"another transfer's slot|spoilt a chunk"):
        for seed in range(60):
            explore(seed)


def explore(seed, steps=1500):
    world = World(seed)
    world.run(steps)
    world.finish()
    ours = [one for one in world.transfers if world.owners[one] in world.senders]
    wants = [want for table, want in world.wants if table in world.receivers.values()]
    assert all(world.ends[one] == 1 for one in (*ours, *wants))
    assert max(world.ends.values()) == 1
    assert all(one.state in (State.DONE, State.CANCELLED, State.FAILED) for one in ours)
    for table in world.receivers.values():
        assert table.arenas.take(8 * PAGE), "the pool's whole capacity did not come back"
    return Counter(one.state for one in ours)


@pytest.mark.parametrize("seed", range(10))
def test_lost_repeated_and_reordered_messages_alone_fail_nothing(seed):
    world = World(seed)
    world.frost = 0
    table, theirs = world.senders[0], world.receivers["a:1"]
    for id in ("id 0", "id 3", "id 6"):
        kind = m.Kind("uint8", ({"id 0": 0, "id 3": 3 * PAGE, "id 6": 23 * PAGE}[id],))
        transfer = Transfer(id, kind, kind.measure(), ("a:1",), handle=len(world.transfers))
        world.transfers.append(table.begin(transfer, 0))
        table.supply(transfer, 0)
        table.source_ready(transfer, 0)
        theirs.receive(receiver.Want(id, kind, 100 * TIMEOUT, 0, {}), 0)
    useful = (world.deliver, world.start_writes, world.land, world.report, world.greet)
    world.steps = dict.fromkeys((*useful, world.start_check, world.finish_check), 20)
    world.steps |= {world.lose: 1, world.repeat: 1, world.wait: 1}
    world.run(20_000)
    assert [one.state for one in world.transfers] == [State.DONE] * 3
    assert not theirs.wants


def test_an_illegal_transition_raises():
    with pytest.raises(machine.IllegalTransition, match='"start" cannot happen in DONE'):
        sender.TRANSFER.after(State.DONE, "start")
    for state in (State.DONE, State.CANCELLED, State.FAILED):
        for event in {event for _, event in sender.TRANSFER._next}:
            with pytest.raises(machine.IllegalTransition):
                sender.TRANSFER.after(state, event)


class Sending:
    def __init__(self, *ids, to=("a:1",)):
        self.table = sender.Sender(TIMEOUT, itertools.count().__next__)
        self.transfers = [self.table.begin(Transfer(id, KIND, PAGE, to), 0) for id in ids]
        self.lines = list(self.table.lines.values())
        for line in self.lines:
            self.table.welcomed(line, 1, TIMEOUT, 0)

    def supply(self):
        for transfer in self.transfers:
            self.table.supply(transfer, 0)
            self.table.source_ready(transfer, 0)

    def grant(self):
        for line in self.lines:
            for serial in list(line.shards):
                self.table.on_reply(
                    line, m.Granted(serial, 1, 0, serial * PAGE, b"", PAGE, 1, 0), 0
                )

    def take(self, line=0):
        return self.table.take(self.lines[line], 0, 1 << 20)


@pytest.mark.parametrize("order", [("grant", "supply"), ("supply", "grant")])
def test_writing_starts_when_both_the_grant_and_the_source_have_come(order):
    sending = Sending("a")
    getattr(sending, order[0])()
    assert (sending.transfers[0].state, sending.take()) == (State.WAITING_INPUTS, [])
    getattr(sending, order[1])()
    assert (sending.transfers[0].state, len(sending.take())) == (State.WRITING, 1)


def test_ready_transfers_to_one_consumer_go_as_one_batch():
    sending = Sending("a", "b", "c", to=("a:1", "b:1"))
    sending.supply()
    sending.grant()
    for line in (0, 1):
        batch = [(chunk.shard.transfer.id, chunk.shard.line) for chunk in sending.take(line)]
        assert batch == [(id, sending.lines[line]) for id in "abc"]


def test_a_cancel_mid_write_is_pending_until_the_write_ends_and_the_receiver_hears():
    sending = Sending("a")
    sending.supply()
    sending.grant()
    (chunk,), (transfer,), (line,) = sending.take(), sending.transfers, sending.lines
    sending.table.cancel(transfer, 0)
    assert (transfer.state, line.notices) == (State.CANCEL_PENDING, [])
    sending.table.wrote(chunk, Outcome(error="broken", doubt=True), 0)
    assert line.notices == [m.Abandoned(0, doubt=True)]
    sending.table.on_reply(line, m.Released(0), 0)
    assert (transfer.state, sending.table.decided) == (State.CANCELLED, [transfer])


def test_tombstones_are_bounded_and_never_scanned(monkeypatch):
    monkeypatch.setattr(machine, "MAX_TOMBSTONES", 10)
    for name in ("__iter__", "keys", "values", "items"):
        monkeypatch.setattr(machine.Tombstones, name, None, raising=False)
    table = Sending(*map(str, range(50))).table
    for now in (TIMEOUT, 2 * TIMEOUT, 3 * TIMEOUT):
        table.tick(now)
    assert all(isinstance(one.error, DeadlineExceeded) for one in table.decided)
    assert (len(table.decided), len(table.tombstones), table.live) == (50, 10, {})
    assert "49" in table.tombstones and "39" not in table.tombstones


def receiving(*serials):
    arena = Arena(1, Pool(Region.allocate(8 * PAGE)), b"", None)
    table = receiver.Receiver(1, Arenas(arena), lease=TIMEOUT, hold=TIMEOUT)
    for serial in serials:
        table.on_message(0, m.Reserve(serial, f"id {serial}", *KIND), 0)
    return table


def test_a_renewed_lease_keeps_no_later_one_from_expiring():
    table = receiving(1, 2)
    for now in range(1, 5 * TIMEOUT):
        table.on_message(0, m.Renew(1), now)
        table.tick(now)
    assert (list(table.entries), table.counts["expiries"]) == ([1], 1)


@pytest.mark.parametrize("doubt", [False, True])
def test_a_cancelled_grant_is_quarantined_until_its_sender_says_that_nothing_can_land(doubt):
    table = receiving(1)
    table.on_message(0, m.Cancel(1), 0)
    assert table.arenas.stats()["quarantined_bytes"] == PAGE
    table.on_message(0, m.Abandoned(1, doubt), 0)
    assert table.arenas.stats()["pool_used_bytes"] == (PAGE if doubt else 0)
    assert len(table.arenas.take_retired()) == doubt


def test_a_notice_of_a_write_outside_the_grant_ends_the_transfer():
    table = receiving(1)
    table.on_message(0, m.Written(1, index=1, checksum=0), 0)
    assert "outside its grant" in table.replies[0][-1].reason
    assert table.take(1) is None
