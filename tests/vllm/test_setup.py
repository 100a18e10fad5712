"""How each of vLLM's processes reads the instance's one config."""

import pytest

from xferkit import ConfigError
from xferkit.vllm import internals
from xferkit.vllm.setup import Setup

pytestmark = pytest.mark.vllm

LISTEN = "127.0.0.1:14579"


@pytest.fixture(params=[False, True], ids=["in the caller's process", "in one of vLLM's"])
def is_own_process(request, monkeypatch):
    monkeypatch.setattr(internals, "signals_end_this_process", lambda: request.param)
    return request.param


@pytest.mark.parametrize("defaults", [{}, {"listen": LISTEN}])
def test_options_for_a_plugin_that_is_not_used_are_refused(is_own_process, defaults):
    with pytest.raises(ConfigError, match='options for "memory"'):
        Setup({"transport": "tcp", "memory": {"capacity": "1GiB"}}, **defaults)


def test_a_default_holds_only_where_the_config_is_silent(is_own_process):
    settings = Setup({"transport": "tcp", "packing": True}, packing=False, listen=LISTEN).settings
    assert (settings.packing, settings.listen) == (True, LISTEN)
    assert settings.interruptible != is_own_process
    assert Setup({"transport": "tcp", "interruptible": True}).settings.interruptible


def test_a_config_with_no_transport_does_not_listen_by_default():
    assert Setup({"storage": "memory"}, listen=LISTEN).settings.listen is None
