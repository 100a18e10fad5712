"""Runs every check that a config calls for. A check's failure does not stop the next."""

import functools
from collections.abc import Iterator, Sequence

import attrs

from xferkit.errors import ConfigError, Unavailable
from xferkit.push.driver.listener import locate
from xferkit.registry import Registry
from xferkit.runtime.address import Address
from xferkit.tools.doctor import machine, model, storage, targets, transport
from xferkit.tools.doctor.findings import Finding, examine, explain
from xferkit.tools.doctor.targets import FoundConfig

# A check makes several calls, each of which may take the timeout.
_TIMEOUTS_PER_CHECK = 12


def check_all(
    sources: Sequence[str], peer: Address | None, timeout: float, vllm: Sequence[str] = ()
) -> tuple[list[Finding], bool]:
    """The findings for these files or JSON texts, and whether any config is wrong as written.
    `vllm` has the arguments of `vllm serve`, if a model is to be checked too."""
    findings: list[Finding] = []
    found: list[FoundConfig] = []
    for source in sources:
        try:
            found += targets.read(source)
        except ConfigError as error:
            findings.append(explain("config", error))
    if not sources:
        found = [FoundConfig("", {"transport": "tcp"} if peer else {})]
    bad_config, pushes = bool(findings), False
    for target in found:
        try:
            registry = Registry(target.values)
            registry.validate()
            targets.check_role(target, registry.settings)
            if registry.settings.listen is not None:
                locate(registry.settings)
        except (ConfigError, Unavailable) as error:
            if isinstance(error, ConfigError):
                bad_config = True
            own = [explain("config", error)]
        else:
            if registry.settings.transport:
                pushes = True
            own = [*_check(target, registry, peer, timeout)]
            if vllm and target.cache != "ec":
                own += examine("model", model.served(vllm, target.values), model.PATIENCE + 1)
        findings += (attrs.evolve(one, check=f"{target.label}{one.check}") for one in own)
    if peer and not pushes and not bad_config:
        fix = 'Set transport to that of the peer, such as "tcp".'
        findings.append(Finding("peer", "failed", "the config has no transport.", fix))
    return findings, bad_config


def _check(
    target: FoundConfig, registry: Registry, peer: Address | None, timeout: float
) -> Iterator[Finding]:
    settings = registry.settings
    uses = ", ".join(f"{key} {name}" for key, name in settings.selected)
    yield Finding("config", "ok", uses or "it selects no plugin")
    values = {**target.values, "timeout": min(settings.timeout, timeout)}
    check = functools.partial(examine, patience=_TIMEOUTS_PER_CHECK * timeout)
    yield from check("staging", machine.staging(values))
    yield from check("memlock", machine.memlock(registry))
    for name in settings.tiers:
        tier = settings.tier(name)
        for finding in check(f"storage {name}", storage.tier(values, name)):
            if tier and tier.optional and finding.status == "failed":
                found = f"{finding.found} The tier is optional, so a server starts without it."
                finding = attrs.evolve(finding, status="warning", found=found)
            yield finding
    if settings.transport:
        yield from check("listen", transport.listen(registry))
        yield from check(f"transport {settings.transport}", transport.loop(values))
        if peer:
            yield from check("peer", transport.peer(attrs.evolve(target, values=values), peer))
