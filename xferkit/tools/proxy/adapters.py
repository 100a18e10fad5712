"""Gives a LoRA adapter back to an instance that has restarted without it.

The proxy knows how an adapter was loaded only if it passed that on itself. Another proxy may have
loaded, replaced or unloaded it, so the last word is with the instances that have run for longer.
"""

import asyncio
import contextlib
import json
import logging
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp
import attrs

from xferkit.tools.proxy.fleet import CHECK_TIMEOUT, NO_ANSWER, ServingInstance
from xferkit.tools.proxy.params import text_field
from xferkit.tools.proxy.routes import LOAD_ADAPTER, UNLOAD_ADAPTER

log = logging.getLogger("xferkit.proxy")


@attrs.frozen
class _Load:
    body: dict[str, Any]
    headers: Mapping[str, str] = attrs.field(repr=False)  # With the key that vLLM asks for.
    at: float


class Adapters:
    def __init__(self, instances: Sequence[ServingInstance]) -> None:
        self._instances = instances
        self._loads: dict[str, _Load] = {}
        self._locks = weakref.WeakValueDictionary[str | None, asyncio.Lock]()

    def changing(self, name: str | None) -> asyncio.Lock:
        """Held while an adapter is loaded, unloaded or given back."""
        return self._locks.setdefault(name, asyncio.Lock())

    def note(self, path: str, name: str, data: bytes, headers: Mapping[str, str]) -> None:
        """For a request about an adapter that the instances have carried out."""
        if path == UNLOAD_ADAPTER:
            self._loads.pop(name, None)
        elif path == LOAD_ADAPTER:
            body = json.loads(data)
            body.pop("load_inplace", None)
            self._loads[name] = _Load(body, headers, time.monotonic())

    async def restore_all(self, session: aiohttp.ClientSession, instance: ServingInstance) -> None:
        for name, load in list(self._loads.items()):
            await self.restore(session, instance, name, load.headers)

    async def restore(
        self,
        session: aiohttp.ClientSession,
        instance: ServingInstance,
        name: str,
        headers: Mapping[str, str],
    ) -> bool:
        """Whether the fleet has such an adapter, and the instance has been told to load it."""
        async with self.changing(name):
            if (body := await self._how_to_load(session, instance, name, headers)) is None:
                return False
            try:
                async with instance.post_json(session, LOAD_ADAPTER, body, headers) as reply:
                    outcome = f"it answered {reply.status}"
                    if b"already been loaded" in await reply.read():
                        return True
            except NO_ANSWER as error:
                outcome = f"it gave no answer ({type(error).__name__})"
        message = "%s instance %s was told to load the adapter %.200r again, and %s"
        log.warning(message, instance.role, instance.name, name, outcome)
        return True

    async def _how_to_load(
        self,
        session: aiohttp.ClientSession,
        instance: ServingInstance,
        name: str,
        headers: Mapping[str, str],
    ) -> dict[str, Any] | None:
        load = self._loads.get(name)
        since = load.at if load else instance.up_since
        elders = [
            one for one in self._instances if one.up and one.up_since < since and one != instance
        ]
        answers = await asyncio.gather(*(_adapters_of(session, one, headers) for one in elders))
        if not (listings := [one for one in answers if one is not None]):
            return load.body if load else None
        path = next((one[name] for one in listings if name in one), None)
        if path is None:
            self._loads.pop(name, None)
            return None
        return (load.body if load else {}) | {"lora_name": name, "lora_path": path}


def adapter_in(path: str, data: bytes) -> str | None:
    """The adapter that a request loads or unloads, if it does."""
    return text_field(data, "lora_name") if path in (LOAD_ADAPTER, UNLOAD_ADAPTER) else None


async def _adapters_of(
    session: aiohttp.ClientSession, instance: ServingInstance, headers: Mapping[str, str]
) -> dict[str, str] | None:
    """The path of each by its name, or None if the instance does not say."""
    with contextlib.suppress(*NO_ANSWER, ValueError, LookupError, TypeError, AttributeError):
        async with (
            asyncio.timeout(CHECK_TIMEOUT),
            instance.send(session, "GET", "/v1/models", None, headers) as reply,
        ):
            models = (await reply.json())["data"]
        return {one["id"]: one["root"] for one in models if one.get("parent")}
    return None
