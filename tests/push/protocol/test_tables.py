"""The two tables by themselves, with no sockets, threads or clock."""

import itertools
from collections import Counter

import pytest

from tests.push.protocol.simulation import PAGE, TIMEOUT, World
from xferkit import DeadlineExceeded, Region
from xferkit.push.protocol import incoming, outgoing, states, wire
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.grants import Arena, Arenas
from xferkit.push.protocol.outgoing import Transfer, TransferState, WriteResult
from xferkit.push.protocol.receiver_table import ReceiverTable
from xferkit.push.protocol.sender_table import SenderTable
from xferkit.runtime.pool import Pool
from xferkit.staging.sections import Sections

TABLES = (outgoing.TRANSFER, outgoing.DELIVERY, incoming.INCOMING)
KIND = m.ValueKind("uint8", (PAGE,))


def test_in_any_world_no_slot_has_two_owners_and_every_transfer_ends_once(monkeypatch):
    taken, after = set(), states.Transitions.after

    def note(table, state, event):
        taken.add((table, state, event))
        return after(table, state, event)

    monkeypatch.setattr(states.Transitions, "after", note)
    endings = Counter()
    for seed in range(60):
        try:
            endings += explore(seed)
        except Exception as error:
            error.add_note(f"Repeat it with explore({seed}).")
            raise
    assert endings["packed fragments"] > 50
    assert taken == {(table, *row) for table in TABLES for row in table._next}
    assert (
        min(
            endings[state]
            for state in (TransferState.DONE, TransferState.CANCELLED, TransferState.FAILED)
        )
        > 50
    )


def test_those_worlds_catch_a_receiver_that_frees_a_slot_at_its_deadline(monkeypatch):
    end = Arenas.end
    monkeypatch.setattr(Arenas, "end", lambda self, grant, doubt: end(self, grant, doubt=False))
    with pytest.raises(AssertionError, match=r"another transfer's slot|spoilt a fragment"):
        for seed in range(60):
            explore(seed)


def explore(seed, steps=1500):
    world = World(seed)
    world.run(steps)
    world.finish()
    ours = [one for one in world.transfers if world.owners[one] in world.senders]
    receives = [receive for table, receive in world.receives if table in world.receivers.values()]
    assert all(world.ends[one] == 1 for one in (*ours, *receives))
    assert max(world.ends.values()) == 1
    assert all(
        one.state in (TransferState.DONE, TransferState.CANCELLED, TransferState.FAILED)
        for one in ours
    )
    for table in world.receivers.values():
        assert table.arenas.take(8 * PAGE), "the pool's whole capacity did not come back"
    return Counter(one.state for one in ours) + Counter({"packed fragments": world.packed_checks})


@pytest.mark.parametrize("seed", range(10))
def test_lost_repeated_and_reordered_messages_alone_fail_nothing(seed):
    world = World(seed)
    world.frost = 0
    table, theirs = world.senders[0], world.receivers["a:1"]
    for id in ("id 0", "id 3", "id 6"):
        kind = m.ValueKind("uint8", ({"id 0": 0, "id 3": 3 * PAGE, "id 6": 23 * PAGE}[id],))
        transfer = Transfer(id, kind, kind.measure(), ("a:1",), call=len(world.transfers))
        world.transfers.append(table.begin(transfer, 0))
        table.supply(transfer, 0)
        table.source_ready(transfer, 0)
        theirs.receive(incoming.Receive(id, kind, 100 * TIMEOUT, 0, {}), 0)
    useful = (world.deliver, world.start_writes, world.land, world.report, world.greet)
    world.steps = dict.fromkeys((*useful, world.start_check, world.finish_check), 20)
    world.steps |= {world.lose: 1, world.repeat: 1, world.wait: 1}
    world.run(20_000)
    assert [one.state for one in world.transfers] == [TransferState.DONE] * 3
    assert not theirs.receives


def test_an_illegal_transition_raises():
    with pytest.raises(states.IllegalTransition, match='"start" cannot happen in DONE'):
        outgoing.TRANSFER.after(TransferState.DONE, "start")
    for state in (TransferState.DONE, TransferState.CANCELLED, TransferState.FAILED):
        for event in {event for _, event in outgoing.TRANSFER._next}:
            with pytest.raises(states.IllegalTransition):
                outgoing.TRANSFER.after(state, event)


class Sending:
    def __init__(self, *ids, to=("a:1",)):
        self.table = SenderTable(TIMEOUT, itertools.count().__next__)
        self.transfers = [self.table.begin(Transfer(id, KIND, PAGE, to), 0) for id in ids]
        self.peers = list(self.table.peers.values())
        for peer in self.peers:
            self.table.on_welcome(peer, 1, TIMEOUT, 0)

    def supply(self):
        for transfer in self.transfers:
            self.table.supply(transfer, 0)
            self.table.source_ready(transfer, 0)

    def grant(self):
        for peer in self.peers:
            for serial in list(peer.deliveries):
                self.table.on_reply(
                    peer, m.Granted(serial, 1, 0, serial * PAGE, b"", PAGE, 1, 0), 0
                )

    def take(self, peer=0):
        return self.peers[peer].take_batch(0, 1 << 20)


@pytest.mark.parametrize("order", [("grant", "supply"), ("supply", "grant")])
def test_writing_starts_when_both_the_grant_and_the_source_have_come(order):
    sending = Sending("a")
    getattr(sending, order[0])()
    assert (sending.transfers[0].state, sending.take()) == (TransferState.WAITING_INPUTS, [])
    getattr(sending, order[1])()
    assert (sending.transfers[0].state, len(sending.take())) == (TransferState.WRITING, 1)


def test_ready_transfers_to_one_consumer_go_as_one_batch():
    sending = Sending("a", "b", "c", to=("a:1", "b:1"))
    sending.supply()
    sending.grant()
    for peer in (0, 1):
        batch = [
            (fragment.delivery.transfer.id, fragment.delivery.peer)
            for fragment in sending.take(peer)
        ]
        assert batch == [(id, sending.peers[peer]) for id in "abc"]


def test_a_cancel_mid_write_is_pending_until_the_write_ends_and_the_receiver_hears():
    sending = Sending("a")
    sending.supply()
    sending.grant()
    (fragment,), (transfer,), (peer,) = sending.take(), sending.transfers, sending.peers
    sending.table.cancel(transfer, 0)
    assert (transfer.state, peer.notices) == (TransferState.CANCEL_PENDING, [])
    sending.table.on_write(fragment, WriteResult(error="broken", doubt=True), 0)
    assert peer.notices == [m.Abandoned(0, doubt=True)]
    sending.table.on_reply(peer, m.Released(0), 0)
    assert (transfer.state, sending.table.decided) == (TransferState.CANCELLED, [transfer])


def test_tombstones_are_bounded_and_never_scanned(monkeypatch):
    monkeypatch.setattr(states, "MAX_TOMBSTONES", 10)
    for name in ("__iter__", "keys", "values", "items"):
        monkeypatch.setattr(states.Tombstones, name, None, raising=False)
    table = Sending(*map(str, range(50))).table
    for now in (TIMEOUT, 2 * TIMEOUT, 3 * TIMEOUT):
        table.tick(now)
    assert all(isinstance(one.error, DeadlineExceeded) for one in table.decided)
    assert (len(table.decided), len(table.tombstones), table.live) == (50, 10, {})
    assert "49" in table.tombstones and "39" not in table.tombstones


def receiving(*serials):
    arena = Arena(1, Pool(Region.allocate(8 * PAGE)), b"", None)
    table = ReceiverTable(1, Arenas(arena), lease=TIMEOUT, hold=TIMEOUT)
    for serial in serials:
        table.on_message(0, m.Reserve(serial, f"id {serial}", *KIND), 0)
    return table


def test_a_renewed_lease_keeps_no_later_one_from_expiring():
    table = receiving(1, 2)
    for now in range(1, 5 * TIMEOUT):
        table.on_message(0, m.Renew(1), now)
        table.tick(now)
    assert (list(table.incoming), table.counts["expiries"]) == ([1], 1)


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
    table.on_message(0, m.Written(1, index=1, digest=0), 0)
    assert "outside its grant" in table.replies[0][-1].reason
    assert table.checks.take(1) is None


def table_of(*sizes):
    return bytes(Sections.of([bytes(size) for size in sizes]))


@pytest.mark.parametrize(
    "digest",
    [b"", table_of(256)[:-1], table_of(), table_of(255), table_of(PAGE), table_of(256, 256)],
    ids=["empty", "short", "no section", "odd", "no smaller", "too many sections"],
)
def test_a_table_of_sections_that_does_not_fit_its_fragment_ends_the_transfer(digest):
    table = receiving()
    table.unpacks = True
    table.on_message(0, m.Reserve(1, "id", *KIND), 0)
    table.on_message(0, m.Written(1, 0, digest), 0)
    assert "packing does not fit" in table.replies[0][-1].reason
    assert table.checks.take(1) is None


@pytest.mark.parametrize("some_device", [False, True])
@pytest.mark.parametrize("destination", [None, False, True])
def test_a_fragment_may_come_packed_only_if_its_grant_says_so(some_device, destination):
    table = receiving()
    table.unpacks = some_device
    if destination is not None:
        table.receive(incoming.Receive("id", KIND, TIMEOUT, 0, unpacks=destination), 0)
    table.on_message(0, m.Reserve(1, "id", *KIND), 0)
    table.unpacks = True  # A grant that has been given does not change.
    table.on_message(0, m.Renew(1), 0)
    allowed = some_device if destination is None else destination
    assert [grant.takes_packed for grant in table.replies[0]] == [allowed] * 2
    table.on_message(0, m.Written(1, 0, table_of(256)), 0)
    assert (table.checks.take(1) is not None) == allowed


def test_a_full_batch_of_packed_notices_fits_in_a_frame():
    notices = [m.Written(2**63, 2**40, table_of(256))] * (m.MAX_BATCH + 1)
    frames = wire.Wire(None)
    heard = [
        frames.unpack(frames.pack(wire.Type.NOTICES, 0, 1, batch)).body
        for batch in wire.batches(notices)
    ]
    assert list(itertools.chain(*heard)) == notices


class Traffic:
    """Senders and one receiver whose pool has 8 pages, with no faults and no delay."""

    def __init__(self):
        self.world = World(0)
        self.world.frost = 0
        self.receiver = self.world.receivers["a:1"]
        self.receiver._hold = 1000 * TIMEOUT

    def push(self, sender, id, nbytes=PAGE):
        world, table = self.world, self.world.senders[sender]
        transfer = Transfer(id, m.ValueKind("uint8", (nbytes,)), nbytes, ("a:1",))
        transfer.call = len(world.transfers)
        world.transfers.append(table.begin(transfer, world.now))
        table.supply(transfer, world.now)
        table.source_ready(transfer, world.now)
        self.settle()
        return transfer

    def settle(self):
        for _ in range(10):  # Each time, the world picks at random whose checks to start.
            self.world.settle()

    def wait(self):
        self.world.now += TIMEOUT / 4
        for table in (self.receiver, *self.world.senders):
            table.tick(self.world.now)
        self.settle()

    def drop_one(self):
        self.receiver.discard(next(iter(self.receiver.held)), self.world.now)


def test_a_second_sender_waits_for_as_long_as_the_pushes_ahead_of_it_move():
    traffic = Traffic()
    transfers = [traffic.push(number // 30, str(number)) for number in range(40)]
    for _ in transfers:
        traffic.wait()
        traffic.drop_one()
    assert traffic.world.now > 5 * TIMEOUT
    assert {transfer.state for transfer in transfers} == {TransferState.DONE}


def test_a_receive_waits_for_as_long_as_the_pushes_ahead_of_its_own_move():
    table = receiving(*range(40))
    receives = [incoming.Receive(f"id {n}", KIND, TIMEOUT, 0) for n in range(40)]
    for receive in receives:
        table.receive(receive, 0)
    for turn in range(40):
        now = turn * TIMEOUT / 2
        for serial in range(turn, 40):
            table.on_message(0, m.Renew(serial), now)
        table.on_message(0, m.Written(turn, 0, 0), now)
        table.on_check(table.checks.take(1), True, now)
        table.tick(now)
    assert (table.decided, {one.error for one in receives}) == (receives, {None})


def test_later_pushes_that_overtake_one_do_not_put_off_its_deadline():
    traffic = Traffic()
    traffic.push(0, "held")
    too_large = traffic.push(1, "whole pool", 8 * PAGE)
    traffic.world.check_value = lambda _: None
    for number in range(8):
        receive = incoming.Receive(str(number), KIND, TIMEOUT, traffic.world.now, {})
        traffic.receiver.receive(receive, traffic.world.now)
        assert traffic.push(0, str(number)).state is TransferState.DONE
        traffic.wait()
    assert "had no room" in str(too_large.error)


def test_thousands_of_waiting_deliveries_are_kept_up_by_one_message_each_way():
    sender, receiver = Sending().table, receiving()
    for number in range(3000):
        sender.begin(Transfer(str(number), KIND, PAGE, ("a:1",)), 0)
    [peer] = sender.peers.values()
    sender.on_welcome(peer, 1, TIMEOUT, 0)
    for now in range(5 * TIMEOUT):
        requests, peer.requests = peer.requests, []
        for request in requests:
            receiver.on_message(0, request, now)
        replies = receiver.replies.pop(0)
        for reply in replies:
            sender.on_reply(peer, reply, now)
        assert not now or len(requests) == len(replies) == 1
        sender.tick(now + 1)
        receiver.tick(now + 1)
    assert len(sender.live) == len(receiver.incoming) == 3000


def test_an_enclosed_value_of_the_wrong_size_is_refused():
    table = receiving()
    table.on_message(0, m.Enclosed(1, "id", *KIND, data=bytes(PAGE + 1)), 0)
    assert "came with 4097 bytes" in table.replies[0][-1].reason and not table.incoming
