"""A config whose tiers hold the records of several models and tenants."""

import json

import torch

import xferkit
from xferkit import Tag

SALT = "hunter2 é"
TAGS = {
    "alice": Tag.of("org/big", salt=SALT, aliases=["chat"]),
    "bob": Tag.of("org/big", salt="bob"),
    "public": Tag.of("org/big"),
    "small": Tag.of("org/small\x1b[31m", salt=SALT),
}
VALUE = torch.arange(1024, dtype=torch.int32)
RECORD = 8192


def write_config(path, **config):
    path.write_text(json.dumps({"pool_size": "16MiB"} | config, default=str))
    return path


def fill(connector, tags=TAGS, count=3):
    for owner, tag in tags.items():
        values = {f"{owner}/{number}": VALUE for number in range(count)}
        assert all(connector.save(values, tag=tag).result().values())


def owners_left(connector):
    """Those of whom any tier still has a record."""
    keys = [f"{owner}/{number}" for owner in TAGS for number in range(3)]
    return {key.partition("/")[0] for key in connector.load(keys).result()}


def check_info_and_purges(cli, path):
    """For the tests of a plugin whose server has to be started."""
    with xferkit.Connector(config=path) as connector:
        fill(connector)
        status, out, _ = cli("cache", "info", "--config", path, "--json")
        (tier,) = json.loads(out)["tiers"]
        assert (status, tier["models"]["org/big"]["records"]) == (0, 9)
        assert tier["ages"] == {"under an hour": tier["total"]}
        for selector, left in (
            ("--older-than=1h", {*TAGS}),
            (f"--salt={SALT}", {"bob", "public"}),
            ("--all", set()),
        ):
            assert cli("cache", "purge", "--config", path, selector)[0] == 0
            assert owners_left(connector) == left
