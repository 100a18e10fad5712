import json

import pytest

from tests.benchmarks.__main__ import NAMES, load, main
from xferkit.tools import cli
from xferkit.tools.bench import choice


@pytest.mark.parametrize("name", NAMES)
def test_each_benchmark_still_imports(name):
    assert callable(load(name).cases)


def test_a_benchmark_runs_on_the_harness_of_the_command(capsys):
    assert main(["toolkit", "--only=8 staged", "--rounds=1", "--json"]) == 0
    ours, theirs = json.loads(capsys.readouterr().out)
    assert ours["contender"] == "xferkit" and theirs["ratio"] > 0


@pytest.mark.parametrize("name", choice._IN_THE_TESTS)
def test_the_command_says_how_to_run_a_benchmark_that_is_here(name, capsys):
    assert cli.main(["bench", name]) == 2
    assert f"`python -m tests.benchmarks {name}`" in capsys.readouterr().err
    assert load(name)


def test_a_wrong_name_is_refused_before_any_run(capsys):
    assert main(["toolkit", "tpc"]) == 2
    printed = capsys.readouterr()
    assert not printed.out and "no benchmark is named 'tpc'" in printed.err
