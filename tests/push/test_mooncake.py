"""Each way in which the Transfer Engine surprises, and the plugin's answer to it."""

import contextlib
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pytest

from tests.push import party
from tests.push.party import MIB, PATIENCE, PROTOCOL, sized
from tests.push.test_transports import ANY_PORT, POOL, await_stats, collect, exchange, fill_pool
from tests.support import eventually
from xferkit import (
    ConfigError,
    Connector,
    DeadlineExceeded,
    Extent,
    TransferError,
    Unavailable,
    open_plugin,
)
from xferkit_plugins.mooncake import environment
from xferkit_plugins.mooncake import transport as plugin
from xferkit_plugins.mooncake.engine import MooncakeEngine
from xferkit_plugins.mooncake.options import Options

system = pytest.mark.system
_late = []
_changers = set()


@pytest.fixture
def transport():
    return "mooncake"


def open_to_all():
    listening = [one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"]
    return {where.port for where in listening if where.ip in ("0.0.0.0", "::")}


def engine_ports(process):
    return process.run(open_to_all)


@contextlib.contextmanager
def ends():
    with contextlib.ExitStack() as stack:
        target, writer = (
            open_plugin("transport", "mooncake", {"protocol": PROTOCOL}, insecure=True)
            for _ in "ab"
        )
        stack.callback(target.close)
        stack.callback(writer.close)
        pool, source = target.allocate(MIB), writer.allocate(MIB)
        source.tensor.fill_(1)
        writer.connect("127.0.0.1", target.listen("127.0.0.1", "127.0.0.1"), PATIENCE)
        yield pool.tensor, writer, source


def test_an_engine_that_does_not_import_names_both_packages(monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    with pytest.raises(Unavailable, match=r"mooncake-transfer-engine-non-cuda.*libibverbs1"):
        Connector(transport="mooncake", insecure=True)


def hide_devices():
    environment._VERBS = environment._VERBS / "none"


@system
def test_rdma_where_there_is_none_is_refused_with_the_reason_and_the_fix(fork):
    process = fork()
    process.run(hide_devices)
    error = process.refusal(transport="mooncake", insecure=True)
    assert isinstance(error, Unavailable) and "no RDMA device here is active" in error.reason
    assert 'Set mooncake.protocol to "tcp"' in error.fix


@system
def test_the_environment_cannot_choose_another_path_and_no_worker_thread_changes_it(fork, config):
    rx, tx = fork(), fork()
    other = {"MC_FORCE_HCA" if PROTOCOL == "tcp" else "MC_FORCE_TCP": "1"}
    for process in (rx, tx):
        process.setenv(**other)
        process.run(watch_the_environment)
    rx.address = rx.open(**config, listen=ANY_PORT)
    tx.open(**config)
    exchange(tx, rx, "id", sized(MIB))
    assert len(engine_ports(rx)) == (2 if PROTOCOL == "tcp" else 1)  # TCP has a port for bytes.
    assert rx.run(changers) == tx.run(changers) == {"MainThread"}


def watch_the_environment():
    def note(event, _):
        if event in ("os.putenv", "os.unsetenv"):
            _changers.add(threading.current_thread().name)

    sys.addaudithook(note)


def changers():
    return _changers


@pytest.mark.parametrize("typed", ["mlx5_0,mlx5_1", "mlx5_0, mlx5_1", " mlx5_0 mlx5_1, "])
def test_a_device_list_may_have_spaces(typed):
    assert Options(device=typed).devices == ["mlx5_0", "mlx5_1"]


def register_gpu_memory_in_vain():
    region = SimpleNamespace(address=0, nbytes=0, on_host=False, device="cuda:0")
    with pytest.raises(Unavailable) as refusal:
        MooncakeEngine(Options(protocol=PROTOCOL), "127.0.0.1", region)
    return refusal.value.fix


@system
def test_gpu_memory_that_cannot_be_registered_names_both_drivers(fork):
    fix = fork().run(register_gpu_memory_in_vain)
    assert "nvidia-peermem" in fix and "WITH_NVIDIA_PEERMEM=0" in fix


@system
def test_settings_that_cannot_work_are_refused(fork, config):
    process = fork()
    on_gpu = config | {"mooncake": {"protocol": PROTOCOL, "gpu": 99}}
    assert "Unset it to keep the pool in host memory" in str(process.refusal(**on_gpu))
    assert "MC_USE_IPV6=1" in str(process.refusal(**config, listen="[::1]:0"))
    process.setenv(MC_TCP_PROTO="1")
    assert "reports success before the bytes have landed" in str(process.refusal(**config))


def write_around_a_bad_address():
    with ends() as (pool, writer, source):
        offsets = [0, MIB - 99, 200, -1, 400]
        results = writer.write([Extent(source.slot(0, 100), offset) for offset in offsets])
        return [result is None for result in results], int(pool.sum())


@system
def test_a_bad_address_is_refused_and_the_rest_has_landed_when_the_write_returns(fork):
    assert fork().run(write_around_a_bad_address) == ([True, False, True, False, True], 300)


def write_many_pieces():
    with ends() as (pool, writer, source):
        results = writer.write([Extent(source.slot(0, 10), 20 * n) for n in range(2500)])
        results += writer.write([Extent(source.slot(0, 10), MIB - 10)])
        return set(results), int(pool.sum())


@system
def test_more_pieces_than_can_be_in_flight_all_land_and_the_peer_is_still_served(fork):
    assert fork().run(write_many_pieces) == ({None}, 25_010)


def fail_the_next_write_and_land_it_later():
    def fail(write, transport, extents):
        _late.append((transport._engine.native, transport._target, extents[0]))
        raise TransferError("status -1")

    party.once(plugin.MooncakeTransport, "write", fail)


def land_it():
    engine, target, extent = _late[0]
    piece = (extent.source.address, target.address + extent.offset, extent.source.nbytes)
    return engine.transfer_check_status(engine.transfer_submit_write(target.name, *piece))


@system
def test_a_failed_write_may_still_land_so_the_receiver_retires_its_engine(start):
    rx, tx = start(listen=ANY_PORT), start()
    before = engine_ports(rx)
    tx.run(fail_the_next_write_and_land_it_later)
    tx.push("failed", sized(MIB), rx.address)
    assert "status -1" in str(tx.error("failed"))
    await_stats(rx, retirements=1)
    held = fill_pool(tx, rx, "new")
    assert before - engine_ports(rx)
    tx.run(land_it)
    collect(rx, held)


@system
def test_a_senders_death_is_no_fence_so_the_receiver_retires_its_engine(start):
    rx, tx = start(listen=ANY_PORT), start()
    tx.freeze_mid_write()
    tx.push("id", sized(POOL), rx.address)
    tx.await_frozen()
    tx.kill()
    rx.skip()
    await_stats(rx, retirements=1, pool_used_bytes=0)


def stop_before_first_contact():
    party.once(plugin, "_first_contact", lambda contact, *given: party.stop() or contact(*given))


def is_contacting():
    return any(thread.name == "xferkit-mooncake" for thread in threading.enumerate())


@system
def test_first_contact_with_a_stalled_peer_blocks_no_other_and_ends_by_the_deadline(start):
    stalled, healthy, tx = start(listen=ANY_PORT), start(listen=ANY_PORT), start()
    tx.run(stop_before_first_contact)
    tx.push("stalled", sized(MIB), stalled.address)
    tx.await_frozen()
    stalled.freeze()
    tx.thaw()
    eventually(lambda: tx.run(is_contacting))
    exchange(tx, healthy, "meanwhile", sized(MIB))
    tx.skip()
    assert isinstance(tx.error("stalled"), DeadlineExceeded)
    assert tx.run(is_contacting)


@system
def test_waiting_for_a_stalled_peer_spins_no_core(start):
    rx, tx = start(listen=ANY_PORT), start()
    tx.freeze_mid_write()
    tx.push("id", sized(POOL), rx.address)
    tx.await_frozen()
    rx.freeze()
    tx.thaw()
    time.sleep(1)
    before = sum(tx.system.cpu_times()[:2])
    time.sleep(2)
    assert sum(tx.system.cpu_times()[:2]) - before < 1
    assert tx.stats()["pending_pushes"] == 1


@system
def test_engines_of_one_process_never_register_the_same_memory_or_none(start):
    process = start(listen=ANY_PORT)
    for number, sample in enumerate((sized(0), sized(POOL))):
        process.push(str(number), sample, process.address)
        assert process.error(str(number)) is None
        collect(process, {str(number): sample})


@system
@pytest.mark.parametrize("own", [{}, {"listen": ANY_PORT}, {"listen": "10.9.0.1:0", "secret": "s"}])
def test_a_namespace_with_a_way_out_needs_insecure_and_opens_no_port_without_it(
    fork, config, new_network, own
):
    here = new_network()
    here.join(new_network(), "10.9.0.1", "10.9.0.2")
    process = fork(here)
    error = process.refusal(**config, **own)
    assert isinstance(error, ConfigError)
    assert "(here wire)" in str(error) and "insecure = true" in str(error)
    assert not engine_ports(process)


@system
def test_a_namespace_whose_link_is_down_needs_no_insecure(start, new_network):
    here = new_network()
    here.join(new_network(), "10.9.0.1", "10.9.0.2")
    here.ip("link set wire down")
    exchange(start(here), start(here, listen=ANY_PORT), "id", sized(MIB))


@system
def test_no_variable_confines_its_ports_even_in_a_namespace_with_two_addresses(
    fork, config, new_network
):
    """Once this fails, Mooncake can be confined, and loopback need not ask for `insecure`."""
    here = new_network()
    here.join(new_network(), "10.9.0.1", "10.9.0.2")
    process = fork(here)
    process.setenv(MC_TCP_BIND_ADDRESS="127.0.0.1", MC_RDMA_BIND_ADDRESS="127.0.0.1")
    process.open(**config, listen=ANY_PORT, insecure=True)
    assert len(engine_ports(process)) == 2


def write_without_the_secret(descriptor):
    with contextlib.closing(
        open_plugin("transport", "mooncake", {"protocol": PROTOCOL}, insecure=True)
    ) as writer:
        source = writer.allocate(4096)
        writer.connect("127.0.0.1", descriptor, PATIENCE)
        return writer.write([Extent(source.slot(0, 4096), 0)])


@system
def test_its_ports_are_open_to_all_as_the_docs_say_and_the_checksum_catches_damage(start, fork):
    rx, tx = start(listen=ANY_PORT, secret="s"), start(secret="s")
    tx.push("id", sized(MIB), rx.address)
    assert tx.error("id") is None and engine_ports(rx) and engine_ports(tx)
    assert fork().run(write_without_the_secret, rx.descriptor()) == [None]
    rx.receive("id", sized(MIB))
    assert "did not match their checksum" in str(rx.error("id"))
