import errno
import gc
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import xferkit
from tests import services
from tests.support import DTYPES, eventually, pattern, poisoned, raw, same
from xferkit_plugins.hf3fs import Hf3fsClient

pytestmark = pytest.mark.system

PAGE = 8192
SIZE = 64 * PAGE


def pages(count, seed=0):
    return [pattern([PAGE], torch.uint8, seed * 100 + n) for n in range(count)]


def blanks(count):
    return [poisoned([PAGE], torch.uint8) for _ in range(count)]


def holdings(mount):
    gc.collect()
    mappings = Path("/proc/self/maps").read_text().count("/dev/shm/")
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("xferkit-hf3")]
    registered = os.listdir(mount / "3fs-virt/iovs")
    return len(os.listdir("/proc/self/fd")), mappings, len(threads), len(registered)


def holdings_after_first_use(mount):
    """The binding keeps one descriptor for each mount that it has used."""
    before = holdings(mount)
    Hf3fsClient(mount / "first", PAGE, PAGE, 1).close()
    return before[0] + 1, *before[1:]


def is_back_to(before, mount):
    return all(now <= then for now, then in zip(holdings(mount), before, strict=True))


@pytest.fixture
def client(mount):
    with Hf3fsClient(mount / "kv", SIZE, PAGE, 16) as client:
        yield client


@pytest.fixture
def hasty(mount, daemon):
    """Its deadline is short only for the calls that are meant to miss it."""
    with Hf3fsClient(mount / "kv", SIZE, PAGE, 4) as client:

        def overdue(call, *arguments):
            client._timeout = 0.2
            try:
                return call(*arguments)
            finally:
                client._timeout = 30

        daemon.set(seed=None)
        yield client, overdue
        daemon.set(hold=None)


def test_results_and_bytes_come_in_the_callers_order(client):
    tensors = [pattern([PAGE - 100 * n], torch.uint8, n) for n in range(16)]
    offsets = [(n * 7 % 16) * PAGE + n for n in range(16)]
    sizes = [tensor.nbytes for tensor in tensors]
    assert client.batch_write(offsets, tensors) == sizes
    into = [poisoned(tensor.shape, torch.uint8) for tensor in tensors]
    assert client.batch_read(offsets[::-1], into[::-1]) == sizes[::-1]
    assert all(map(same, tensors, into))
    client.flush()
    stored = client.path.read_bytes()
    assert [stored[at : at + n] for at, n in zip(offsets, sizes, strict=True)] == [
        *map(raw, tensors)
    ]
    assert len(stored) == client.get_size() == SIZE


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_dtype_and_any_strides_round_trip(client, device):
    for seed, dtype in enumerate(DTYPES):
        tensors = [
            pattern([6, 10], dtype, seed, device).t(),
            pattern([], dtype, seed, device),
            pattern([0, 3], dtype, seed, device),
        ]
        into = [poisoned([10, 12], dtype, device)[:, ::2], poisoned([], dtype, device), tensors[2]]
        sizes = [tensor.nbytes for tensor in tensors]
        assert client.batch_write([1, PAGE, 5], tensors) == sizes
        assert client.batch_read([1, PAGE, 5], into) == sizes
        assert all(map(same, tensors, into)), dtype


@pytest.mark.gpu
@pytest.mark.parametrize("with_event", [False, True])
def test_a_write_waits_for_the_kernel_that_fills_its_tensor(client, with_event):
    (wanted,) = pages(1)
    source, tensor = wanted.cuda(), torch.zeros(PAGE, dtype=torch.uint8, device="cuda")
    client.batch_write([0], [tensor])
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(400_000_000)
        tensor.copy_(source)
        if not with_event:
            assert client.batch_write([0], [tensor]) == [PAGE]
    if with_event:
        assert client.batch_write([0], [tensor], stream.record_event()) == [PAGE]
    into = blanks(1)
    assert client.batch_read([0], into) == [PAGE]
    assert same(into[0], wanted)


def test_a_write_reads_its_tensor_only_after_the_event(client):
    (wanted,), (tensor,), into = pages(1), blanks(1), blanks(1)

    class Event:
        asked = 0

        def query(self):
            self.asked += 1
            return self.asked > 3 and tensor.copy_(wanted) is not None

    assert client.batch_write([0], [tensor], Event()) == [PAGE]
    client.batch_read([0], into)
    assert same(into[0], wanted)


def test_threads_share_a_client(client):
    def work(number):
        offsets = [(number * 12 + n) * PAGE for n in range(12)]
        for turn in range(5):
            tensors, into = pages(12, number * 10 + turn), blanks(12)
            assert client.batch_write(offsets, tensors) == [PAGE] * 12
            assert client.batch_read(offsets, into) == [PAGE] * 12
            assert all(map(same, tensors, into))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


@pytest.mark.parametrize(
    ("offsets", "tensors", "problem"),
    [
        ([0, PAGE], pages(1), "2 offsets for 1 tensors"),
        ([n * PAGE for n in range(17)], pages(17), "exceeds the 16 entries"),
        ([0, -1], pages(2), "offset 1 is out of range"),
        ([0, SIZE - PAGE + 1], pages(2), "offset 1 is out of range"),
        ([0.0], pages(1), "whole number"),
        ([0], [torch.zeros(PAGE // 4 + 1)], "raise bytes_per_page"),
        ([0], [b"bytes"], "not a dense tensor"),
        ([0], [torch.zeros(4, device="meta")], "not a dense tensor"),
    ],
)
def test_a_bad_batch_raises_and_changes_nothing(client, offsets, tensors, problem):
    kept, into = pages(1, seed=9), blanks(1)
    client.batch_write([0], kept)
    for call in (client.check, client.batch_read, client.batch_write):
        with pytest.raises(xferkit.InputError, match=problem):
            call(offsets, tensors)
    assert client.batch_read([0], into) == [PAGE]
    assert same(into[0], kept[0])


def test_overlapping_writes_and_unfillable_views_are_refused(client):
    with pytest.raises(xferkit.InputError, match="overlap"):
        client.batch_write([PAGE - 1, 0], pages(2))
    with pytest.raises(xferkit.InputError, match="expanded"):
        client.batch_read([0], [torch.zeros(1).expand(4)])
    assert client.batch_write([], []) == client.batch_read([], []) == []


def test_opening_never_shortens_a_file(mount):
    tensors, into = pages(1), blanks(1)
    with Hf3fsClient(mount / "kv", SIZE, PAGE, 2) as client:
        client.batch_write([SIZE - PAGE], tensors)
    Hf3fsClient(mount / "kv", PAGE, PAGE, 2).close()
    assert (mount / "kv").stat().st_size == SIZE
    with Hf3fsClient(mount / "kv", 2 * SIZE, PAGE, 2) as client:
        client.batch_read([SIZE - PAGE], into)
    assert same(into[0], tensors[0])
    assert (mount / "kv").stat().st_size == 2 * SIZE


def test_a_short_read_never_passes_on_stale_bytes(client):
    client.batch_write([0], pages(1))
    client.batch_read([0], blanks(1))
    into = blanks(2)
    assert client.batch_read([PAGE // 2, 9 * PAGE], into) == [PAGE // 2, 0]
    assert all(map(same, into, blanks(2)))


def test_a_hole_before_data_reads_as_zeros(client):
    client.batch_write([PAGE], [torch.ones(PAGE, dtype=torch.uint8)])
    into = blanks(1)
    assert client.batch_read([PAGE // 2], into) == [PAGE]
    assert raw(into[0]) == bytes(PAGE // 2) + b"\1" * (PAGE // 2)


def test_an_error_fails_its_own_entry(client, daemon):
    tensors, into, offsets = pages(3), blanks(3), [0, PAGE, 2 * PAGE]
    client.batch_write(offsets, tensors)
    daemon.set(fail={"position": PAGE}, errno=errno.EIO)
    assert client.batch_read(offsets, into) == [PAGE, -errno.EIO, PAGE]
    assert all(map(same, into, [tensors[0], *blanks(1), tensors[2]]))
    assert client.batch_write(offsets, tensors) == [PAGE, -errno.EIO, PAGE]


def test_reads_go_on_while_a_write_is_stuck(client, daemon):
    tensors, into = pages(1), blanks(1)
    client.batch_write([0], tensors)
    daemon.set(hold={"reading": False})
    with ThreadPoolExecutor(1) as thread:
        write = thread.submit(client.batch_write, [PAGE], tensors)
        eventually(lambda: daemon["held"])
        assert client.batch_read([0], into) == [PAGE]
        assert not write.done()
        daemon.set(hold=None)
        assert write.result() == [PAGE]


def test_the_page_of_an_overdue_read_is_not_reused(hasty, daemon):
    client, overdue = hasty
    tensors, late, offsets = pages(4), blanks(1), [n * PAGE for n in range(4)]
    client.batch_write(offsets, tensors)
    client.batch_write([9 * PAGE], tensors[:1])
    daemon.set(hold={"position": 9 * PAGE})
    assert overdue(client.batch_read, [9 * PAGE], late) == [-errno.ETIMEDOUT]
    (stuck,), into = eventually(lambda: daemon["held"]), blanks(4)

    def pages_used():
        assert client.batch_read(offsets, into) == [PAGE] * 4
        return {request["offset"] for request in daemon["requests"][-4:]}

    assert len(used := pages_used()) == 3 and stuck["offset"] not in used
    assert all(map(same, into, tensors))
    daemon.set(hold=None)
    eventually(lambda: len(pages_used()) == 4)
    assert same(late[0], blanks(1)[0])


def test_an_overdue_write_cannot_land_on_a_later_one(hasty, daemon):
    client, overdue = hasty
    old, new, into = pages(1, 1), pages(2, 2), blanks(1)
    daemon.set(hold={"position": 0})
    assert overdue(client.batch_write, [0], old) == [-errno.ETIMEDOUT]
    assert client.batch_write([1, 2 * PAGE], new) == [-errno.EBUSY, PAGE]
    assert client.batch_read([1], into) == [-errno.EBUSY]
    daemon.set(hold=None)
    eventually(lambda: client.batch_write([1], new[:1]) == [PAGE])
    assert client.batch_read([1], into) == [PAGE]
    assert same(into[0], new[0])


def test_with_every_page_in_quarantine_a_call_still_ends(hasty, daemon):
    client, overdue = hasty
    daemon.set(hold={})
    for _ in range(2):
        assert overdue(client.batch_read, [0] * 4, blanks(4)) == [-errno.ETIMEDOUT] * 4
    never = type("Event", (), {"query": lambda self: False})()
    with pytest.raises(xferkit.DeadlineExceeded, match="event"):
        overdue(client.batch_write, [0], pages(1), never)


@pytest.mark.parametrize("unmount", [True, False])
def test_a_dead_daemon_is_an_error_and_the_next_one_serves_a_new_client(daemon, mount, unmount):
    tensors, into = pages(1), blanks(1)
    with Hf3fsClient(mount / "kv", SIZE, PAGE, 4) as client:
        client.batch_write([0], tensors)
        daemon.kill(unmount=unmount)
        assert client.batch_write([PAGE], tensors) == [-errno.ENOTCONN]
    daemon.unmount()
    daemon.start()
    # Between them, these meet every number that the first client's file has left registered.
    clients = [Hf3fsClient(mount / "kv", SIZE, PAGE, 1) for _ in range(4)]
    for client in clients:
        assert client.batch_read([0], into) == [PAGE] and same(into[0], tensors[0])
        client.close()


def test_memory_that_the_daemon_cannot_register_is_found_at_once(daemon, mount):
    daemon.set(unregistrable=PAGE)
    with pytest.raises(xferkit.Unavailable, match=r"could not register.*ulimit -l"):
        Hf3fsClient(mount / "kv", SIZE, PAGE, 4)


def test_a_hung_cluster_stops_no_deadline(daemon, mount):
    client = Hf3fsClient(mount / "kv", SIZE, PAGE, 4)
    with services.ended_if_frozen(daemon):
        client.batch_write([0], pages(1))
        daemon.set(hung=True)
        client.close()
        with pytest.raises(xferkit.DeadlineExceeded):
            Hf3fsClient(mount / "kv", 2 * SIZE, PAGE, 4, timeout=0.5)
        daemon.set(hung=False)


def test_close_under_an_overdue_request_releases_all_once_it_ends(mount, daemon):
    before = holdings_after_first_use(mount)
    client = Hf3fsClient(mount / "kv", SIZE, PAGE, 4)
    daemon.set(seed=None)
    daemon.set(hold={})
    client._timeout = 0.2
    assert client.batch_write([0], pages(1)) == [-errno.ETIMEDOUT]
    client.close()
    client.close()
    with pytest.raises(xferkit.InputError, match="closed"):
        client.batch_read([0], blanks(1))
    del client
    assert daemon["open_files"]
    daemon.set(hold=None)
    eventually(lambda: not daemon["open_files"] and is_back_to(before, mount))


@pytest.mark.parametrize(
    ("step", "call"),
    [
        ("make_iovec", 1),
        ("make_iovec", 2),
        ("make_ioring", 1),
        ("make_ioring", 2),
        ("register_fd", 1),
    ],
)
def test_a_failed_constructor_releases_what_it_took(mount, daemon, monkeypatch, step, call):
    from hf3fs_fuse import io

    real, calls = getattr(io, step), iter(range(1, 9))

    def fail_once(*arguments, **keywords):
        if next(calls) == call:
            raise OSError(errno.ENOMEM, "out of luck")
        return real(*arguments, **keywords)

    before = holdings_after_first_use(mount)
    monkeypatch.setattr(io, step, fail_once)
    with pytest.raises(xferkit.Unavailable, match="out of luck"):
        Hf3fsClient(mount / "kv", SIZE, PAGE, 4)
    eventually(lambda: is_back_to(before, mount))
    eventually(lambda: not daemon["open_files"])


def test_a_bad_setup_names_the_cause_and_the_fix(mount, tmp_path, monkeypatch):
    with pytest.raises(xferkit.Unavailable, match=r"is not on a 3FS mount\. Choose"):
        Hf3fsClient(tmp_path / "kv", SIZE, PAGE, 4)
    assert not (tmp_path / "kv").exists()
    with pytest.raises(xferkit.Unavailable, match="directory exists"):
        Hf3fsClient(mount / "absent" / "kv", SIZE, PAGE, 4)
    with pytest.raises(xferkit.Unavailable, match=r"/dev/shm.*--ipc=host"):
        Hf3fsClient(mount / "kv", SIZE, 1 << 30, 1 << 16)
    with pytest.raises(xferkit.InputError, match="entries is out of range"):
        Hf3fsClient(mount / "kv", SIZE, PAGE, 0)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "hf3fs_fuse.io", None)
        with pytest.raises(xferkit.Unavailable, match=r"cannot import hf3fs_fuse\.io.*Install"):
            Hf3fsClient(mount / "kv", SIZE, PAGE, 4)
