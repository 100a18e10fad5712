"""`xferkit doctor`. A check is a generator of findings, and its failure does not stop the next."""

import argparse
import functools
import sys
from collections.abc import Iterator

import attrs

from xferkit.cli.output import add_json_flag, print_json, print_table
from xferkit.doctor import machine, storage, targets, transport
from xferkit.doctor.findings import Finding, examine, explain
from xferkit.doctor.targets import Target
from xferkit.errors import ConfigError, InputError, Unavailable
from xferkit.push.listener import locate
from xferkit.registry import Registry
from xferkit.runtime.address import Address

# A check makes several calls, each of which may take `--timeout`.
_TIMEOUTS_PER_CHECK = 12


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        "--kv-transfer-config",
        "--ec-transfer-config",
        action="append",
        default=[],
        metavar="FILE",
        help="a config, or a whole vLLM transfer config: a file, or JSON text; repeatable",
    )
    parser.add_argument(
        "--peer",
        metavar="ADDRESS",
        help="also push to the connector or the vLLM instance that listens at HOST:PORT",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=10.0,
        metavar="SECONDS",
        help="how long to wait for a peer or a back end (default: 10)",
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    peer = None if args.peer is None else Address.parse(args.peer)
    if args.peer is not None and not (peer and peer.port):
        raise InputError(f'--peer must be HOST:PORT, like "10.0.0.2:7400", not {args.peer!r:.80}.')
    if not 0 < args.timeout <= 3600:
        raise InputError("--timeout must be above 0 and up to 3600 seconds.")
    findings: list[Finding] = []
    found: list[Target] = []
    for source in args.config:
        try:
            found += targets.read(source)
        except ConfigError as error:
            findings.append(explain("config", error))
    if not args.config:
        found = [Target("", {"transport": "tcp"} if peer else {})]
    bad_config, pushes = bool(findings), False
    for target in found:
        try:
            registry = Registry(target.values)
            registry.validate()
            targets.check_role(target, registry.settings)
            if registry.settings.listen is not None:
                locate(registry.settings)
        except (ConfigError, Unavailable) as error:
            bad_config |= isinstance(error, ConfigError)
            own = [explain("config", error)]
        else:
            pushes |= bool(registry.settings.transport)
            own = [*_check(target, registry, peer, args.timeout)]
        findings += (attrs.evolve(one, check=f"{target.label}{one.check}") for one in own)
    if peer and not pushes and not bad_config:
        fix = 'Set transport to that of the peer, such as "tcp".'
        findings.append(Finding("peer", "failed", "the config has no transport.", fix))
    failed = any(one.status == "failed" for one in findings)
    if args.json:
        print_json({"ok": not failed, "checks": [attrs.asdict(one) for one in findings]})
    else:
        print_table(("check", "result", "found"), map(_row, findings))
    sys.stdout.flush()  # A thread that is stuck on a dead mount may keep the process from ending.
    return 2 if bad_config else int(failed)


def _check(
    target: Target, registry: Registry, peer: Address | None, timeout: float
) -> Iterator[Finding]:
    settings = registry.settings
    uses = ", ".join(f"{key} {name}" for key, name in settings.selected)
    yield Finding("config", "ok", uses or "it selects no plugin")
    values = {**target.values, "timeout": min(settings.timeout, timeout)}
    check = functools.partial(examine, patience=_TIMEOUTS_PER_CHECK * timeout)
    yield from check("staging", machine.staging(values))
    yield from check("memlock", machine.memlock(registry))
    for name in settings.tiers:
        yield from check(f"storage {name}", storage.tier(values, name))
    if settings.transport:
        yield from check("listen", transport.listen(registry))
        yield from check(f"transport {settings.transport}", transport.loop(values))
        if peer:
            yield from check("peer", transport.peer(attrs.evolve(target, values=values), peer))


def _row(finding: Finding) -> tuple[str, str, str]:
    status = "FAILED" if finding.status == "failed" else finding.status
    return finding.check, status, finding.found + (f"\nFix: {finding.fix}" if finding.fix else "")
