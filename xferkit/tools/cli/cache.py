"""`xferkit cache`"""

import argparse
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from xferkit.config.options import parse_seconds
from xferkit.config.units import show_size
from xferkit.errors import ConfigError, InputError
from xferkit.tools.cache import purge, usage
from xferkit.tools.cache.tiers import OpenTier, distinct_tiers, open_tiers
from xferkit.tools.cli.output import add_action, print_json, print_table, print_text
from xferkit.tools.doctor import targets

Configs = Sequence[Mapping[str, Any]]

# For each table: its field, and the further columns with their own fields.
_GROUPS: dict[str, tuple[str, dict[str, str]]] = {
    "model": ("models", {}),
    "namespace": ("namespaces", {"model": "model", "vLLM": "vllm"}),
    "tenant": ("tenants", {}),
    "last used": ("ages", {}),
}
_MOST_TENANTS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    add = functools.partial(add_action, actions)
    add("info", _info, "show each tier's use, by model, namespace, tenant and last use")
    purging = add("purge", _purge, "remove records, and exit with 1 if some were out of reach")
    which = purging.add_argument_group("which records (give one)")
    which.add_argument("--all", action="store_true", help="every record")
    which.add_argument("--model", action="append", metavar="NAME", help="those of one model")
    which.add_argument(
        "--namespace", action="append", metavar="NAME", help="those of one namespace"
    )
    which.add_argument("--salt", action="append", help="those of one cache_salt")
    which.add_argument(
        "--older-than",
        action="append",
        metavar="TIME",
        help="those unused for 12h, 7d or N seconds",
    )
    purging.add_argument(
        "--dry-run", action="store_true", help="say what would be removed, and change nothing"
    )
    add("remove", _remove, "remove this host's memory tiers, once no server uses them")
    for command in actions.choices.values():
        command.add_argument(
            "--config",
            required=True,
            metavar="FILE",
            help="the servers' config, or their vLLM transfer config: a file, or JSON text",
        )


def run(args: argparse.Namespace) -> int:
    return args.action([target.values for target in targets.read(args.config)], args)


def _info(configs: Configs, args: argparse.Namespace) -> int:
    with open_tiers(configs, changing=False) as (tiers, _):
        found = [(tier, usage.measure(tier)) for tier in tiers]
    if args.json:
        print_json({"tiers": [_describe(tier) | attrs.asdict(use) for tier, use in found]})
    else:
        print_usage(found)
    return 1 if any(use.problem and not tier.absent for tier, use in found) else 0


def print_usage(found: Sequence[tuple[OpenTier, usage.TierUsage]]) -> None:
    print_table(
        ("tier", "records", "size", "capacity", "place"),
        (
            (tier.name, *_cells(use.total), _capacity(tier), tier.place)
            for tier, use in found
            if tier.storage
        ),
    )
    for title, (field, columns) in _GROUPS.items():
        rows = [
            (tier.name, group, *(getattr(tally, one) for one in columns.values()), *_cells(tally))
            for tier, use in found
            for group, tally in _shown(field, getattr(use, field))
        ]
        if rows:
            print()
            print_table(("tier", title, *columns, "records", "size"), rows)
    for tier, use in found:
        if use.problem:
            print_text(f"{tier.name}: {use.problem.rstrip('.')}.")


def _shown(field: str, groups: Mapping[str, usage.Tally]) -> list[tuple[str, usage.Tally]]:
    rows = list(groups.items())
    if field != "tenants" or len(rows) <= _MOST_TENANTS:
        return rows
    rest = usage.Tally()
    for _, tally in rows[_MOST_TENANTS:]:
        rest.add(tally.bytes, tally.records)
    return [*rows[:_MOST_TENANTS], ("(smaller ones, which --json lists)", rest)]


def _purge(configs: Configs, args: argparse.Namespace) -> int:
    selector = _selector(args)
    with open_tiers(configs, changing=not args.dry_run) as (tiers, lists):
        outcomes = purge.purge(lists, selector, dry_run=args.dry_run)
    done = [(tier, outcomes[tier]) for tier in tiers]
    complete = all(outcome.complete for _, outcome in done)
    if args.json:
        listed = [_describe(tier) | attrs.asdict(outcome) for tier, outcome in done]
        print_json({"complete": complete, "dry_run": args.dry_run, "tiers": listed})
        return 0 if complete else 1
    removed, kept = ("would remove", "would keep") if args.dry_run else ("removed", "kept")
    for tier, outcome in done:
        if tier.storage:
            print_text(f"{tier.name}: {removed} {outcome.removed}; {kept} {outcome.kept}.")
        for why, tally in outcome.out_of_reach.items():
            print_text(f"{tier.name}: out of reach are {tally}, which {why}.")
        if outcome.problem:
            extent = "only partly" if outcome.removed.records else "not"
            done_to_it = "counted" if args.dry_run else "purged"
            print_text(f"{tier.name}: {extent} {done_to_it}, since {outcome.problem.rstrip('.')}.")
        elif tier.absent:
            print_text(f"{tier.name}: {tier.problem}.")
        if tier.local:
            print_text(f"{tier.name}: each host has its own, so run this on every host.")
    reasons = {why for _, outcome in done for why in outcome.out_of_reach}
    if reasons - {purge.READ_ONLY, purge.NOT_REMOVED}:
        print("Records that cannot be judged were kept. --all removes them from a writable tier.")
    if purge.READ_ONLY in reasons:
        print("Purge a read-only tier with the config of those who write to it.")
    if not any(outcome.removed.records for _, outcome in done):
        if args.model or args.namespace:
            kind = "model" if args.model else "namespace"
            print(f"Nothing of that {kind} was removed. `xferkit cache info` shows their names.")
        elif args.salt:
            print(
                "Nothing with that salt was removed. It must be exactly the requests' cache_salt."
            )
    if args.dry_run:
        print("This was a dry run, which changed nothing.")
    return 0 if complete else 1


def _remove(configs: Configs, args: argparse.Namespace) -> int:
    tiers, _ = distinct_tiers(configs)
    removable = [
        (registry, tier.name)
        for registry, tier in tiers
        if registry.can_remove(tier.name) and not tier.read_only
    ]
    if not removable:
        raise ConfigError(
            "this config has no tier that can be removed, such as memory. To empty its tiers, run "
            "`xferkit cache purge --all`."
        )
    freed = [(name, registry.remove(name)) for registry, name in removable]
    if args.json:
        print_json({"tiers": [{"name": name, "freed_bytes": nbytes} for name, nbytes in freed]})
        return 0
    for name, nbytes in freed:
        result = f"removed, which freed {show_size(nbytes)}"
        print_text(f"{name}: {result if nbytes else 'it does not exist on this host'}.")
    return 0


def _selector(args: argparse.Namespace) -> purge.Selector:
    options = args.model, args.namespace, args.salt, args.older_than
    given = [value for values in options for value in values or ()]
    if len(given) != (0 if args.all else 1):
        raise InputError(
            "say which records to purge, with exactly one of --all, --model NAME, "
            "--namespace NAME, --salt SALT and --older-than TIME. Nothing was removed."
        )
    if args.all:
        return purge.everything()
    if not given[0]:
        raise InputError(
            "the selector is empty, perhaps from an unset variable. Give it a value. Nothing was "
            "removed."
        )
    if args.namespace:
        return purge.of_namespace(given[0])
    if not args.older_than:
        return purge.of_model(given[0]) if args.model else purge.of_salt(given[0])
    try:
        return purge.older_than(parse_seconds(given[0]))
    except ValueError as expected:
        raise InputError(
            f"--older-than must be {expected}, not {given[0]!r:.80}. Nothing was removed."
        ) from None


def _describe(tier: OpenTier) -> dict[str, Any]:
    facts = ("name", "place", "capacity", "local", "absent")
    return {fact: getattr(tier, fact) for fact in facts}


def _cells(tally: usage.Tally) -> tuple[str, str]:
    return f"{tally.records:,}", show_size(tally.bytes)


def _capacity(tier: OpenTier) -> str:
    return show_size(tier.capacity) if tier.capacity else ""
