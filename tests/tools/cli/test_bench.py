import contextlib
import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

import xferkit
from xferkit.tools.bench.harness import Case, measure
from xferkit.tools.cli import main

QUICK = ["--size=4MiB", "--rounds=1", "--may-evict"]
SAVED = [
    {"case": "a $x$ <b>", "contender": "ours", "nbytes": 10**9, "seconds": [0.5], "ratio": 1},
    {"case": "a $x$ <b>", "contender": "theirs", "nbytes": 10**9, "seconds": [1, 3], "ratio": 4},
    {"case": "latency", "contender": "ours", "nbytes": 0, "seconds": [25e-6], "ratio": 1},
]


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "saved.json").write_text(json.dumps(SAVED))
    return f"--replay={tmp_path}/saved.json"


def test_contenders_take_turns_and_the_warm_up_does_not_count():
    order, times = [], {"ours": iter([99, 1, 2, 3]), "theirs": iter([99, 3, 4, 12])}

    def contender(name):
        return lambda: order.append(name[0]) or next(times[name])

    case = Case("case", 8, {name: contender(name) for name in times})
    ours, theirs = measure(case, 3, lambda: order.append(" "))
    assert "".join(order) == "ot to ot to "
    assert (ours.median, ours.spread, ours.ratio, theirs.ratio) == (2, 0.25, 1, 3)


def test_each_hook_of_a_third_partys_plugin_is_measured_beside_itself_and_a_limit(
    outsider, pytestconfig, tmp_path
):
    (scratch := tmp_path / "scratch").mkdir()
    # In a process of its own, since the benchmark's fork server lasts as long as that.
    command = [sys.executable, "-m", "xferkit", "bench", "outsider", *QUICK, f"--dir={scratch}"]
    ran = subprocess.run(
        [*command, "--json"], cwd=pytestconfig.rootpath, capture_output=True, timeout=280
    )
    assert ran.returncode == 0, ran.stderr.decode()
    cases = {}
    for figure in json.loads(ran.stdout):
        assert figure["median"] > 0
        cases.setdefault(figure["case"], []).append(figure["contender"])
    limits = {
        "save": "memcpy",
        "load": "memcpy",
        "gather": "contiguous copy",
        "scatter ": "contiguous copy",
        "push scattered": "loopback socket",
        "for reservation": "loopback socket",
        "for notify": "loopback socket",
    }
    for word, limit in limits.items():
        _, bare, *others = next(names for case, names in cases.items() if word in case)
        assert bare.startswith("bare outsider") and any(limit in name for name in others)
    assert not list(scratch.iterdir())


def test_with_no_name_it_measures_the_configs_store_and_leaves_it_as_it_was(
    outsider, tmp_path, capsys
):
    outsider.records["0" * 64] = b"a server's"
    (tmp_path / "config.toml").write_text('storage = "outsider"')
    assert main(["bench", f"--config={tmp_path}/config.toml", *QUICK]) == 0
    assert "outsider: load 2 MiB records" in capsys.readouterr().out
    assert outsider.records == {"0" * 64: b"a server's"}


@pytest.mark.parametrize("has_prefix", [False, True])
def test_storage_without_room_of_its_own_is_not_even_opened(
    outsider, cli, caplog, tmp_path, monkeypatch, has_prefix
):
    if has_prefix:
        scratch = contextlib.nullcontext({"fault": None})
        monkeypatch.setattr(outsider, "scratch", lambda *_: scratch, raising=False)
    monkeypatch.setattr(outsider, "Storage", None)
    (tmp_path / "config.toml").write_text('storage = "outsider"')
    status, out, err = cli("bench", "--config=config.toml", "--size=4MiB")
    assert (status, out) == (2, "") and "nothing was measured" in err
    assert '"outsider" was not measured' in caplog.text and "--may-evict" in caplog.text


@pytest.mark.parametrize("name", ["file", "memory"])
def test_a_full_live_store_loses_nothing(name, cli, tmp_path, shm_path):
    place = {"path": str(tmp_path / "kv")} if name == "file" else {"directory": shm_path}
    config = {"storage": name, name: place | {"capacity": "64MiB"}, "pool_size": "16MiB"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    keys = list(map(str, range(80)))
    with xferkit.Connector(**config) as live:
        for key in keys:
            live.save({key: torch.zeros(1 << 20, dtype=torch.uint8)}).result()
        before = live.contains(keys)
        status, out, _ = cli("bench", "--config=config.json", "--size=8MiB", "--rounds=1")
        assert status == 0 and f"bare {name}" in out
        assert live.contains(keys) == before and set(before) == {False, True}


@pytest.mark.parametrize("names", [[], ["shelf"], ["outsider"]])
def test_a_named_tier_is_measured_with_its_own_options(outsider, cli, tmp_path, names):
    def bench(**options):
        tier = {"plugin": "outsider", "name": "shelf", "options": options}
        (tmp_path / "config.json").write_text(json.dumps({"storage": [tier]}))
        return cli("bench", *names, "--config=config.json", "--only=load", *QUICK)

    status, out, _ = bench()
    assert status == 0 and "outsider: load 2 MiB records" in out
    status, _, err = bench(fault="garbles")
    assert status == 1 and "did not all come back" in err


def test_a_read_only_tier_is_not_written_to(outsider, cli, tmp_path):
    theirs = {"plugin": "outsider", "name": "theirs", "read_only": True}
    tiers = [theirs | {"options": {"fault": "full"}}, "outsider"]
    (tmp_path / "config.json").write_text(json.dumps({"storage": tiers}))
    status, out, _ = cli("bench", "--config=config.json", *QUICK)
    assert status == 0 and out.count("outsider: load 2 MiB") == 1
    status, out, err = cli("bench", "theirs", "--config=config.json", *QUICK)
    assert (status, out) == (2, "") and '"theirs" is read-only' in err


@pytest.mark.parametrize(
    "fault, case", [("garbles", "load"), ("full", "save"), ("loses", "gather")]
)
def test_a_path_that_moves_wrong_bytes_gets_no_figure(outsider, tmp_path, capsys, fault, case):
    (tmp_path / "config.toml").write_text(f'outsider.fault = "{fault}"')
    flags = [f"--config={tmp_path}/config.toml", f"--only={case}"]
    assert main(["bench", "outsider", *flags, *QUICK]) == 1
    printed = capsys.readouterr()
    assert not printed.out and "xferkit conformance" in printed.err


def test_a_plugin_named_like_a_benchmark_is_what_gets_measured(install, capsys):
    install("pair", "tests.tools.cli.outsider")
    assert main(["bench", "pair", "--only=save", *QUICK]) == 0
    assert "bare pair" in capsys.readouterr().out


def test_a_saved_run_gives_the_same_table_and_drawing_each_time(saved, tmp_path, capsys):
    for name in ("one.svg", "two.svg", "three.png"):
        assert main(["bench", saved, f"--plot={tmp_path / name}"]) == 0
    table = " ".join(capsys.readouterr().out.split())
    assert "ours 2.00 GB/s ±0% theirs 0.50 GB/s ±25% 4.00x as fast latency ours 25 µs" in table
    drawing = (tmp_path / "one.svg").read_text()
    assert drawing == (tmp_path / "two.svg").read_text()
    texts = {text.strip() for text in ElementTree.fromstring(drawing).itertext()}
    assert {"a $x$ <b> (longer is better)", "theirs", "0.50 GB/s", "25 µs"} <= texts
    assert (tmp_path / "three.png").read_bytes().startswith(b"\x89PNG")


def test_two_benchmarks_with_a_case_of_one_name_get_a_panel_each(tmp_path):
    figures = [
        {"case": case, "contender": transport, "nbytes": 0, "seconds": [1], "ratio": 1}
        for transport in ("tcp", "shm")
        for case in ("large", "small")
    ]
    (tmp_path / "run.json").write_text(json.dumps(figures))
    assert main(["bench", f"--replay={tmp_path}/run.json", f"--plot={tmp_path}/run.svg"]) == 0
    assert (tmp_path / "run.svg").read_text().count("small (shorter is better)") == 2


@pytest.mark.parametrize(
    "arguments, said",
    [
        (["hots"], 'Did you mean "host"?'),
        (["host", "--size=lots"], "--size must be a positive size"),
        (["host", "--rounds=0"], "--rounds must be"),
        (["host", "--only=nothing", *QUICK], "no case has 'nothing'"),
        (["host", "--dir=absent"], "Set --dir"),
        (["host", "--plot=out.gif"], "must end in .png"),
        (["host", "--plot=absent/out.png"], "is not a directory"),
        (["host", "--config=absent"], "cannot read the config file"),
        (["host", "--config=other.json"], "file must be a table"),
        (["--replay=absent"], "cannot read"),
        (["--replay=other.json"], "is not the output of"),
        (["host", "--replay=other.json"], "takes no NAME"),
    ],
)
def test_bad_usage_is_explained_and_gives_no_figures(
    arguments, said, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text('{"file": 1}')
    assert main(["bench", *arguments]) == 2
    printed = capsys.readouterr()
    assert not printed.out and said in printed.err


def test_without_matplotlib_a_plot_is_refused_before_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["bench", "host", f"--plot={tmp_path}/out.png"]) == 2
    printed = capsys.readouterr()
    assert not printed.out and "Install xferkit[plot]" in printed.err
