"""`stats()`, and the dashboard and the manual that name its figures."""

import json
import os
import re
import subprocess
import sys

import prometheus_client
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import multiprocess

import xferkit
from tests.docs.exporter import RULES, Endpoint, adapter
from tests.support import eventually, pattern
from xferkit.runtime.metrics import BUCKETS, COUNTERS, GAUGES, HISTOGRAMS, Metrics
from xferkit.vllm.startup import log_tiers

VALUE = pattern((2048,))


@pytest.fixture
def used(outsider, tmp_path):
    """A connector that has had a save, a hit in its second tier, a miss, a push and an expiry."""
    config = {"storage": ["outsider", "file"], "file": {"path": tmp_path / "store"}}
    config |= {"transport": "tcp", "listen": "127.0.0.1:0", "hold_timeout": 0.05}
    with xferkit.Connector(**config, pool_size="16MiB") as connector:
        connector.save({"a": VALUE}).result()
        [name] = outsider.records
        outsider.records[name] = outsider.records[name][:-1]
        assert list(connector.load(["a", "absent"]).result()) == ["a"]
        assert connector.contains(["absent"]) == [False]
        arrival = connector.receive("taken")
        for id in ("taken", "left"):
            connector.push(id, VALUE, to=connector.address).result()
        arrival.result()
        eventually(lambda: connector.stats()["expiries"])
        yield connector


def pick(table, *names):
    return [table[name] for name in names]


def test_each_event_counts_once_for_the_connector_and_once_for_its_plugin(used):
    stats = json.loads(json.dumps(used.stats()))
    plugins, lookups = stats["plugins"], ("hits", "misses", "corrupt", "failures")
    assert pick(stats, *lookups) == [1, 1, 1, 0]
    assert pick(plugins["outsider"], *lookups) == [0, 1, 1, 0]
    assert pick(plugins["file"], *lookups) == [1, 1, 0, 0]
    for table, header in ((stats, 0), (plugins["file"], 4096)):
        assert pick(table, "bytes_saved", "bytes_loaded") == [header + VALUE.nbytes] * 2
    for table in (stats, plugins["tcp"]):
        assert pick(table, "pushes", "bytes_pushed", "expiries") == [2, 2 * VALUE.nbytes, 1]
        assert sum(table["push_seconds"]["counts"]) == 2
    assert (
        sum(stats["load_seconds"]["counts"]) == 1 <= sum(plugins["file"]["read_seconds"]["counts"])
    )


def test_quarantine_is_shown_under_the_tier_that_holds_it(outsider, tmp_path):
    config = {"storage": ["outsider", "file"], "file": {"path": tmp_path / "store"}}
    config |= {"outsider": {"fault": "stalls"}, "transport": "tcp", "listen": "127.0.0.1:0"}
    with xferkit.Connector(**config, pool_size="16MiB", tier_timeout=0.5) as connector:
        connector.save({"a": VALUE}).result()
        held = eventually(lambda: connector.stats()["quarantined_bytes"])
        plugins = connector.stats()["plugins"]
        assert pick(plugins["outsider"], "up", "quarantined_bytes") == [0, held]
        assert pick(plugins["tcp"], "pool_bytes", "quarantined_bytes") == [16 << 20, 0]
        outsider.released.set()
        eventually(lambda: not connector.stats()["plugins"]["outsider"]["quarantined_bytes"])


def test_a_time_on_a_bound_falls_in_that_bucket_and_a_snapshot_stays_as_it_was():
    metrics = Metrics()
    for seconds in (0, BUCKETS[0], BUCKETS[0] * 1.01, 1e9):
        metrics.observe("load_seconds", seconds)
    counts = metrics.snapshot()["load_seconds"]["counts"]
    metrics.observe("load_seconds", 0)
    assert counts == [2, 1, *[0] * (len(BUCKETS) - 2), 1]


@pytest.mark.parametrize("tier", ["memory", "file"])
def test_a_tier_shows_its_use_its_evictions_and_its_lookups(tier, shm_path):
    options = {"directory" if tier == "memory" else "path": shm_path, "capacity": "1MiB"}
    keys, value = list(map(str, range(40))), torch.zeros(60 << 10, dtype=torch.uint8)
    with xferkit.Connector(storage=tier, **{tier: options}) as connector:
        for key in keys:
            connector.save({key: value}).result()
        kept = sum(connector.contains(keys))
        own = connector.stats()["plugins"][tier]
    assert own["evictions"] == len(keys) - kept > 0
    assert own["used_bytes"] == kept * (64 << 10) <= own["capacity_bytes"] <= 1 << 20
    assert sum(own["lookup_seconds"]["counts"]) == 1


def test_a_count_that_starts_again_loses_nothing_and_a_text_is_no_count():
    counts = iter([5, 2, 3, "many"])
    deltas = adapter().Deltas("0", lambda: {"plugins": {"file": {"evictions": next(counts)}}})
    taken = [deltas.mark() or list(deltas.take().values()) for _ in range(4)]
    assert taken == [[5], [2], [1], []]


def test_a_source_that_closes_takes_nothing_from_the_counts_of_another():
    scheduler, index = Metrics(), Metrics()
    endpoint = Endpoint({}, scheduler.snapshot, lambda: index and index.snapshot())
    index.count(misses=5)
    endpoint.step()
    index = None
    scheduler.count(misses=2)
    endpoint.step()
    assert endpoint.value("misses_total") == 7


def test_missed_tokens_are_one_counter_with_a_label_for_their_reason():
    scheduler = Metrics()
    scheduler.count(missed_tokens_evicted=32, missed_tokens_tier_down=5)
    (endpoint := Endpoint({}, scheduler.snapshot)).step()
    for reason, tokens in {"evicted": 32, "tier_down": 5, "damaged": 0}.items():
        assert endpoint.value("missed_tokens_total", reason=reason) == tokens


TIMES = st.floats(0, 100) | st.floats(0, 0.01) | st.sampled_from(BUCKETS)


@settings(max_examples=25)
@given(st.lists(st.lists(TIMES, max_size=6), min_size=1, max_size=3))
def test_an_exported_histogram_has_the_true_buckets_and_the_true_sum(steps):
    metrics = Metrics()
    endpoint = Endpoint({}, metrics.snapshot)
    for times in steps:
        for seconds in times:
            metrics.observe("load_seconds", seconds)
        endpoint.step()
    every = [seconds for times in steps for seconds in times]
    assert endpoint.value("load_seconds_sum") == pytest.approx(sum(every))
    for bound in BUCKETS:
        below = sum(seconds <= bound for seconds in every)
        assert endpoint.value("load_seconds_bucket", le=str(bound)) == below


def test_the_sum_is_true_over_several_processes_too(tmp_path, pytestconfig):
    program = """if True:
        import sys, xferkit
        from tests.docs.exporter import Endpoint
        metrics = xferkit.Metrics()
        for seconds in sys.argv[1:]:
            metrics.observe("load_seconds", float(seconds))
        Endpoint({}, metrics.snapshot).step()
    """
    env = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    for times in (["0.002", "0.002", "9"], ["0.3", "45"]):
        command = [sys.executable, "-c", program, *times]
        subprocess.run(command, env=env, cwd=pytestconfig.rootpath, check=True)
    endpoint = Endpoint({})
    endpoint.registry = prometheus_client.CollectorRegistry()
    multiprocess.MultiProcessCollector(endpoint.registry, str(tmp_path))
    assert endpoint.value("load_seconds_sum") == pytest.approx(54.304)
    assert endpoint.value("load_seconds_count") == 5


def test_the_line_at_the_start_names_each_tier_and_its_place(tmp_path, caplog):
    down = {"plugin": "file", "name": "nfs", "read_only": True, "optional": True}
    down["options"] = {"path": tmp_path / "absent"}
    file = {"path": tmp_path / "kv", "capacity": "2GiB", "direct": False}
    config = xferkit.Config(storage=["file", down], file=file, helpers=False)
    with xferkit.Connector(**config) as connector, caplog.at_level("INFO"):
        log_tiers("KV", config, connector.stats())
    assert caplog.messages[-1] == (
        f"xferkit stores KV in: file ({tmp_path}/kv, 2.00 GiB, buffered I/O); nfs (read-only, down)"
    )


@pytest.fixture
def endpoint(used):
    """That of an instance with this connector, before its first step."""
    scheduler = Metrics()
    scheduler.count("file", hit_tokens=0, prefill_seconds_saved=0)
    config = {"storage": ["outsider", "file"], "transport": "tcp"}
    return Endpoint(config, used.stats, scheduler.snapshot)


def series(endpoint):
    samples = [sample for metric in endpoint.registry.collect() for sample in metric.samples]
    return [(sample.name, sample.labels) for sample in samples]


@pytest.fixture
def exported(endpoint):
    """The labels of each series that the vLLM adapter exports."""
    endpoint.step()
    return series(endpoint)


def test_every_count_is_exported_as_0_before_the_first_step(endpoint):
    before = series(endpoint)
    endpoint.step()
    later = {one[0] for one in series(endpoint) if one not in before}
    assert later and later <= {f"xferkit_{name}" for name in GAUGES}


def test_every_query_of_the_dashboard_selects_a_series_that_is_exported(exported, pytestconfig):
    dashboard = json.loads((pytestconfig.rootpath / "docs/grafana.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", ())]
    for target in targets:
        query = target["expr"]
        wanted = re.findall(r'(\w+)(?:=~|!=|=)"', query)
        wanted += re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        wanted += re.findall(r"\{\{(\w+)", target["legendFormat"])
        selectors = re.findall(r'(xferkit_\w+)\{[^}]*plugin(!?)="all"\}', query)
        assert len(selectors) == query.count("xferkit_") > 0, "it would count things twice"
        for name, by_plugin in selectors:
            assert any(
                (found, labels["plugin"] != "all") == (name, bool(by_plugin))
                and set(wanted) <= {*labels, "instance"}
                for found, labels in exported
            ), query
    for variable in dashboard["templating"]["list"][1:]:
        name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert label in {*dict(exported)[name], "instance"}
    queries = " ".join(target["expr"] for target in targets)
    assert not [name for name in COUNTERS | GAUGES | HISTOGRAMS if f"xferkit_{name}" not in queries]


def test_the_manual_explains_every_metric_and_alerts_on_real_ones(exported, pytestconfig):
    page = (pytestconfig.rootpath / "docs/operations.md").read_text()
    assert not [name for name in COUNTERS | GAUGES | HISTOGRAMS if f"`{name}`" not in page]
    rules = RULES.read_text()
    alerted = set(re.findall(r"(xferkit_(?!proxy)\w+)\{", rules))
    assert alerted and alerted <= dict(exported).keys()
    assert not [name for name in re.findall(r"alert: (\w+)", rules) if f"`{name}`" not in page]
