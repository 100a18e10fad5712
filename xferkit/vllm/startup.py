"""What both connectors log as they start: their tiers, their peers and their namespace."""

import contextlib
import json
import logging
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xferkit import Config, Threads
from xferkit.vllm.namespaces import VERSION, Namespace

log = logging.getLogger("xferkit")

# The facts that say where a tier is. A plugin's others might hold anything.
_PLACES = ("path", "server", "endpoint", "master")
# The sampler ends by itself well before this.
_SAMPLE_TIMEOUT = 60.0
_MOST_NAMESPACES = 8


def log_tiers(
    cache: str,
    config: Config,
    stats: Mapping[str, Any],
    describe_room: Callable[[str, int | None], str] | None = None,
) -> None:
    """`describe_room` says what a tier of some name and capacity holds."""
    settings, described = config.settings, []
    for tier in filter(None, map(settings.tier, settings.tiers)):
        own = stats["plugins"][tier.name]
        facts = [str(own[place]) for place in _PLACES if place in own]
        capacity = own["capacity_bytes"] if isinstance(own.get("capacity_bytes"), int) else None
        if capacity is not None:
            facts.append(f"{capacity / 2**30:.2f} GiB")
        if describe_room:
            facts.append(describe_room(tier.name, capacity))
        if "io" in own:
            facts.append(f"{own['io']} I/O")
        if tier.read_only:
            facts.append("read-only")
        if not own["up"]:
            facts.append("down")
        described.append(f"{tier.name} ({', '.join(facts)})" if facts else tier.name)
    log.info("xferkit stores %s in: %s", cache, "; ".join(described))


def log_peers(cache: str, config: Config, address: str | None, ranks: Sequence[str]) -> None:
    """`address` is where the scheduler listens, and `ranks` are where its ranks do."""
    settings = config.settings
    facts = [f"listens on {address}" if address else "does not listen"]
    if ranks:
        facts.append(f"its ranks on {', '.join(ranks)}")
    facts.append(f"peers: {', '.join(settings.peers) or 'none'}")
    log.info("xferkit hands over %s by %s: %s", cache, settings.transport, "; ".join(facts))


class Survey:
    """Logs the other namespaces that tiers hold this model under. Nothing waits for it."""

    def __init__(
        self,
        config: Config,
        tiers: Sequence[str],
        ours: Namespace,
        model: str,
        versions: Mapping[str, str],
    ) -> None:
        """`versions` has the label that this very model would have under each version of vLLM."""
        self._ours, self._model, self._versions = ours, model, versions
        self._closed = False
        self._child: subprocess.Popen[bytes] | None = None
        self._thread = Threads.spawn("survey", lambda: self._run(config, tiers))

    def close(self) -> None:
        self._closed = True
        if self._child:
            self._child.kill()
        self._thread.close(timeout=1)

    def _run(self, config: Config, tiers: Sequence[str]) -> None:
        try:
            rows = self._sample(config, tiers)
        except (OSError, ValueError, TypeError, subprocess.SubprocessError) as error:
            if not self._closed:
                log.info("xferkit could not look for other namespaces of this model: %s", error)
            return
        places: dict[str, dict[str, None]] = defaultdict(dict)
        reasons: dict[str, str] = {}
        for tier, model, cache, label, name, fingerprint in rows:
            other = Namespace(cache, label, name, bytes.fromhex(fingerprint))
            if reason := self._compare(other, model):
                places[name][tier] = None
                if fingerprint or name not in reasons:
                    reasons[name] = reason
        for name, reason in list(reasons.items())[:_MOST_NAMESPACES]:
            level = logging.INFO if self._may_hit(name) else logging.WARNING
            held = f"xferkit also finds this model in {', '.join(places[name])} under the namespace"
            log.log(level, "%s %s, %s", held, ascii(name)[1:-1], reason)
        if (more := len(reasons) - _MOST_NAMESPACES) > 0:
            log.warning("it finds %d more such namespaces. `xferkit cache info` lists all.", more)

    def _sample(self, config: Config, tiers: Sequence[str]) -> list[list[str]]:
        given = json.dumps({"config": dict(config), "tiers": tiers}, default=os.fspath).encode()
        self._child = child = subprocess.Popen(
            [sys.executable, "-P", "-m", "xferkit.tools.cache.sample"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # It would repeat what the instance logs of its tiers.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        with child, contextlib.ExitStack() as stack:
            stack.callback(child.kill)
            if self._closed:
                return []
            output = child.communicate(given, _SAMPLE_TIMEOUT)[0]
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, child.args)
        return list(json.loads(output))

    def _may_hit(self, name: str) -> bool:
        return self._ours.name.startswith(f"{name}-")

    def _compare(self, other: Namespace, model: str) -> str | None:
        """How it differs from ours. None if it is ours, or another model's."""
        ours = self._ours
        if other.cache != ours.cache or other.name == ours.name:
            return None
        if self._may_hit(other.name):
            return "from an earlier xferkit. Those records hit unless the KV layout has changed."
        version = other.version or self._versions.get(other.label)
        if other.fingerprint:
            parts = ours.differences(other)
            is_this_model = model == self._model or "weights" not in parts
        else:
            parts = [VERSION] if version else []
            is_this_model = model == self._model or bool(version)
        if not is_this_model:
            return None
        if VERSION in parts:
            parts[parts.index(VERSION)] += f" ({version} there, {ours.version} here)"
        what = ", ".join(parts) or "the weights or settings (an earlier xferkit did not note which)"
        return (
            f"which differs in: {what}. Those records do not hit here. If no instance uses them, "
            "remove them with `xferkit cache purge --namespace`."
        )
