"""Placement on several NUMA nodes. The kernel's part is stood in for, but for one node."""

import errno
from pathlib import Path

import pytest
import torch

from tests.plugins.memory.support import KIB, held, name, put
from xferkit_plugins.memory import numa, tables

MIB = 1 << 20


@pytest.fixture
def asked(monkeypatch):
    """What the kernel was asked for, on a host whose GPUs are on nodes 1 and 3."""
    ranges = []
    monkeypatch.setattr(numa, "gpu_nodes", lambda: [1, 3])
    monkeypatch.setattr(numa, "_prefer", lambda _, *where: ranges.append(where))
    return ranges


@pytest.fixture
def rank_on(open_tier, asked, monkeypatch):
    def rank_on(node, **more):
        monkeypatch.setattr(numa, "own_node", lambda: node)
        return open_tier(capacity="128MiB", **more)

    return rank_on


def save(tier, first, count, asked):
    """Gives the node of each run."""
    slots = tier.claim([60 * KIB + 997 * at for at in range(count)])
    tier.publish([name(first + at) for at in range(count)], slots)
    tier.release(slots)
    places = [tier.region.file[1] + run.offset for slot in slots for run in slot.runs]
    return [node for at in places for start, stop, node in asked if start <= at < stop]


@pytest.mark.parametrize(("nodes", "expected"), [([1, 1], [1]), ([1, 0], [0, 1]), ([-1], [])])
def test_the_gpus_nodes_come_from_sysfs(tmp_path, monkeypatch, nodes, expected):
    buses = [f"0000:0{number}:00.0" for number in range(len(nodes))]
    for bus, node in zip(buses, nodes, strict=True):
        (tmp_path / "proc/driver/nvidia/gpus" / bus).mkdir(parents=True)
        (tmp_path / "sys/bus/pci/devices" / bus).mkdir(parents=True)
        (tmp_path / "sys/bus/pci/devices" / bus / "numa_node").write_text(f"{node}\n")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert (numa.gpu_nodes(tmp_path), numa.own_node(tmp_path)) == (expected, None)
    # Once CUDA has started, only the GPUs that it sees count.
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(numa, "_bus_of", buses.__getitem__)
    own = nodes[0] if nodes[0] >= 0 else None
    assert (numa.gpu_nodes(tmp_path), numa.own_node(tmp_path)) == ([own] if own else [], own)


@pytest.mark.parametrize(("named", "nodes"), [(None, [1, 3]), (2, [2]), ([0, 2, 5], [0, 2, 5])])
def test_a_new_tier_is_spread_evenly_over_the_nodes(rank_on, asked, named, nodes):
    rank_on(None, numa_node=named)
    tier = rank_on(None)
    starts, stops, placed = map(list, zip(*asked, strict=True))
    assert placed == nodes and [*starts, 128 * MIB] == [0, *stops]
    assert all(abs(stop - start - 128 * MIB / len(nodes)) < 4 * MIB for start, stop, _ in asked)
    assert put(tier, 0, tier.capacity) and held(tier, [0]) == [0]


def test_each_rank_of_an_instance_saves_near_its_gpu_in_a_full_tier_too(rank_on, asked):
    ranks, near = {node: rank_on(node) for node in (1, 3)}, []
    for step in range(600):
        for node, tier in ranks.items():
            nodes = save(tier, 1000 * step + 100 * node, 1 + step % 20, asked)
            near += [one == node for one in nodes]
    stats = ranks[1].stats()
    assert stats["evictions"] > 2000 and sum(near) > 0.96 * len(near)
    assert stats["used_bytes"] > 0.95 * stats["capacity_bytes"]


def test_a_rank_that_is_alone_uses_the_other_node_before_it_evicts(rank_on, asked):
    tier, nodes = rank_on(3), []
    while not tier.stats()["evictions"]:
        nodes += save(tier, len(nodes), 10, asked)
    assert set(nodes[: len(nodes) // 3]) == {3}
    assert tier.stats()["used_bytes"] > 0.95 * tier.capacity


def test_a_gpu_on_another_node_is_served_with_a_warning(rank_on, caplog):
    assert put(rank_on(2), 0)
    assert "NUMA nodes [1, 3], and this GPU is on node 2" in caplog.text


def test_a_kernel_that_refuses_leaves_one_zone_and_a_warning(rank_on, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EPERM, "NUMA node 1")

    monkeypatch.setattr(numa, "_prefer", refuse)
    tier = rank_on(1)
    assert len(tier.claim([tier.capacity])[0].runs) == 1 and "SYS_NICE" in caplog.text


def test_the_kernel_keeps_the_node_with_the_file(open_tier):
    maps = Path("/proc/self/numa_maps")
    if not maps.exists():
        pytest.skip("this kernel has no NUMA")
    tier = open_tier(numa_node=0)
    assert tables.Tables(tier._segment.memory).nodes == [0]
    (line,) = (one for one in maps.read_text().splitlines() if tier.stats()["path"] in one)
    assert "prefer:0" in line
