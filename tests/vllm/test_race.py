"""The races of `xferkit bench` in vLLM, on a CPU: tiny models, and no rivals that need a GPU."""

import json
import re

import attrs
import pytest

from xferkit.tools import cli
from xferkit.tools.bench import encoder, vllm
from xferkit.tools.bench.race import entrants, heats
from xferkit.tools.bench.race.models import SHAPES, Shape

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


def _shortened(event):
    work = tuple(1024 if part == heats._LONG else part for part in event.work)
    ours = [name for name in event.entrants if name not in entrants.RIVALS]
    return attrs.evolve(event, entrants=ours, work=work)


def test_the_chosen_cases_run_and_the_room_of_the_kv_is_reported(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(SHAPES, "tiny", Shape(layers=2, hidden=256, inner=256, heads=2, kv_heads=2))
    monkeypatch.setattr(heats, "_EVENTS", [_shortened(event) for event in heats._EVENTS])
    monkeypatch.setattr(heats, "_LONG", 1024)
    monkeypatch.setattr(heats, "fit_together", lambda _: True)
    monkeypatch.setattr(vllm, "_storage", lambda setup, _: heats.cases(setup))
    flags = ["--model=tiny", "--only=31k +", "--only=tmpfs", "--rounds=2", f"--dir={tmp_path}"]
    assert cli.main(["bench", "vllm", *flags, "--json"]) == 0
    printed = capsys.readouterr()
    figures = json.loads(printed.out)
    assert [(one["case"], one["contender"]) for one in figures] == [
        ("tiny: turn of 31k + 1,024", entrants.XFERKIT),
        ("tiny: turn of 31k + 1,024", "the GPU's own cache"),
        ("tiny: long turn from file on tmpfs", entrants.TMPFS),
    ]
    for ours in (figures[0], figures[2]):
        # A CPU's values are not packed, so they take their size and a header.
        assert 0.9 < float(re.search(r"1/([\d.]+)", ours["remark"])[1]) < 1
        assert f"{ours['case']}: {ours['contender']}" in printed.err


def test_a_pair_is_raced_and_its_decode_server_is_given_the_kv(capsys, tmp_path):
    flags = ["--only=1,024, beside xferkit over shm", "--rounds=1", f"--dir={tmp_path}", "--json"]
    assert cli.main(["bench", "pair", *flags]) == 0
    contenders = [one["contender"] for one in json.loads(capsys.readouterr().out)]
    assert contenders == ["xferkit over tcp", "xferkit over shm", "one server"]


def test_encoder_outputs_are_raced_in_turn_and_at_once(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(encoder, "_others", lambda *_: {})  # Their servers take 8 GB more.
    flags = ["--only=pushed: one image", "--rounds=1", f"--dir={tmp_path}", "--json"]
    assert cli.main(["bench", "encoder", *flags]) == 0
    contenders = [one["contender"] for one in json.loads(capsys.readouterr().out)]
    assert contenders == ["xferkit", "xferkit, at once"]
