"""What a release offered is still offered. Additions are fine, unless they demand something new."""

import json
from pathlib import Path

import pytest

from tests.released.surface import surface

RELEASED = json.loads(Path(__file__).with_name("0.1.0.json").read_text())


def broken_promises(released, today):
    for name, promise in released.items():
        if name not in today:
            yield f"{name} is gone"
            continue
        for aspect, before in promise.items():
            now = today[name].get(aspect)
            if not still_holds(aspect, before, now):
                yield f"{name}: {aspect} were {before}, and are {now}"


def still_holds(aspect, before, now):
    if aspect == "values" or now is None:
        return before == now
    if aspect == "demands":
        return set(now) <= set(before)
    if aspect != "parameters":
        return set(before) <= set(now)
    positional = [one for one in before if one[1].startswith("POSITIONAL")]
    added = [one for one in now if one not in before]
    return (
        now[: len(positional)] == positional
        and all(one in now for one in before)
        and all(default or kind.startswith("VAR") for _, kind, default in added)
    )


def test_every_name_argument_hook_flag_and_config_key_of_the_release_is_kept():
    assert list(broken_promises(RELEASED, surface())) == []


@pytest.mark.parametrize(
    ("name", "aspect", "change"),
    [
        ("xferkit.Connector.save", "parameters", lambda old: [*old[:2], [*old[2][:2], "False"]]),
        ("xferkit.Connector.load", "parameters", lambda old: [*old, ["new", "KEYWORD_ONLY", None]]),
        ("xferkit.open_plugin", "parameters", lambda old: old[::-1]),
        ("xferkit.Storage", "demands", lambda old: [*old, "scan"]),
        ("xferkit.DeadlineExceeded", "bases", lambda old: old[:1]),
        ("command proxy --prefill", "values", lambda old: None),
        ("plugin file", "keys", lambda old: old[1:]),
    ],
)
def test_a_change_that_would_break_a_user_is_noticed(name, aspect, change):
    changed = RELEASED[name] | {aspect: change(RELEASED[name][aspect])}
    assert len(list(broken_promises(RELEASED, RELEASED | {name: changed}))) == 1
