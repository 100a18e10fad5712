"""Opens each tier, in this process or in a helper, and allocates the pool that they share."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator

from xferkit.config.relative import AnchoredRegistry, StartFolder, check_start, relative_paths
from xferkit.contracts.storage import Allocating, Framed, Guarding
from xferkit.errors import ConfigError, TransferError, Unavailable
from xferkit.registry import Registry
from xferkit.runtime.backoff import backoff
from xferkit.runtime.descriptors import needing_descriptors
from xferkit.runtime.loop import Loop
from xferkit.runtime.threads import Threads
from xferkit.staging.regions import Region, aligned
from xferkit.store.backend import Backend, InProcess
from xferkit.store.helper.owner import Launcher
from xferkit.store.record import MAX_RECORD_BYTES
from xferkit.store.reopening import Reopening
from xferkit.store.room import shared_region
from xferkit.store.stand_ins import StandIns

log = logging.getLogger("xferkit")


class Backends:
    def __init__(
        self, registry: Registry, loop: Loop, stack: contextlib.ExitStack, *, renewing: bool
    ) -> None:
        """All that it opens is closed with `stack`. If `renewing`, a connector is running."""
        self._renewing = renewing
        self._registry, self._loop, self._stack = registry, loop, stack
        settings = self._settings = registry.settings
        self._tiers = {name: tier for name in settings.tiers if (tier := settings.tier(name))}
        self.by_name: dict[str, Backend] = {}
        # Why each optional tier that did not open is down.
        self.down: dict[str, str] = {}
        self.hub: Region | None = None
        self.hub_mark: Callable[[], int] | None = None
        # For each slower tier, if the hub lends split slots.
        self.stand_ins: dict[str, StandIns] = {}
        self._hub_is_framed = False
        with needing_descriptors("the tiers cannot be opened"):
            self._folder = stack.enter_context(contextlib.closing(StartFolder()))
            check_start(registry, self._folder)
            self._open()

    def outdated(self) -> bool:
        """Whether a tier was removed, or a renewed hub has opened too late to be the hub."""
        for place, name in enumerate(self._tiers):
            backend = self.by_name[name]
            opened = backend.opened if isinstance(backend, Reopening) else backend
            if not isinstance(opened, InProcess):
                continue
            if opened.offers(Guarding) and opened.storage.was_removed():
                log.warning('storage "%s" was removed or replaced, so it is opened anew', name)
                return True
            if self._renewing and not place and opened.lends and not self.hub:
                return True
        return False

    def _open(self) -> None:
        registry, settings, stack = self._registry, self._settings, self._stack
        away = [name for name in self._tiers if settings.helpers and registry.traits(name).helper]
        for name in self._tiers:
            if name not in away:
                self._open_here(name)
        self.pool = self._allocate_pool(shared=bool(away))
        self.regions = [self.pool, self.hub] if self.hub else [self.pool]
        if away and not all(region.file for region in self.regions):
            log.warning("%s runs in this process, since a tier's memory cannot be shared", away)
            while away:
                self._open_here(away.pop(0))
        for name in settings.tiers[1:] if self._hub_is_framed else ():
            allocate = shared_region if name in away else Region.allocate
            self.stand_ins[name] = StandIns(self._loop, allocate, settings.tier_timeout)
            stack.callback(self.stand_ins[name].close)
        for name, backend in self.by_name.items():
            if isinstance(backend, InProcess):
                first = name == settings.tiers[0]
                backend.register([self.pool] if first else self._regions_of(name))
            elif isinstance(backend, Reopening):
                backend.regions = self._regions_of(name)
        self._open_in_helpers(away)

    def _regions_of(self, name: str) -> list[Region]:
        """All that a slot may lie in when it is passed to that tier."""
        return self.regions + (self.stand_ins[name].regions if name in self.stand_ins else [])

    def _open_here(self, name: str) -> None:
        backend: Backend
        if self._tiers[name].optional:
            backend = late = Reopening(self._loop, name, functools.partial(self._make, name))
            with contextlib.ExitStack() as on_error:
                on_error.callback(late.close)
                with self._unless_optional(name):
                    backend = late.take_if_open(self._settings.tier_timeout)
                on_error.pop_all()
        else:
            backend = self._make(name)
        self.by_name[name] = backend
        if name == self._settings.tiers[0] and isinstance(backend, InProcess) and backend.lends:
            self._stack.callback(self._close_hub, backend)
            self.hub = backend.storage.region
            self._hub_is_framed = backend.offers(Framed)
            self.hub_mark = backend.storage.mark if backend.offers(Guarding) else None
        else:
            self._stack.callback(backend.close)

    def _open_in_helpers(self, names: list[str]) -> None:
        helpers = {}
        for name in names:
            config = self._registry.tier_config(name)
            launcher = Launcher(self._loop, name, config, self._regions_of(name), self._folder)
            helpers[name] = launcher.launch()
            self.by_name[name] = Reopening(self._loop, name, launcher.launch, helpers[name])
            self._stack.callback(self.by_name[name].close)
        for name, helper in helpers.items():
            with self._unless_optional(name):
                optional = self._tiers[name].optional
                helper.wait_until_open(self._settings.tier_timeout if optional else None)

    def _make(self, name: str) -> InProcess:
        registry, folder = self._registry, self._folder
        with needing_descriptors(f'storage "{name}" cannot be opened'):
            if relative_paths(registry.options(name)):
                files_from = folder.find() or folder.name
                registry = AnchoredRegistry(registry.values, folder.name, files_from)
            backend = InProcess(self._loop, name, registry)
        if self._tiers[name].read_only:
            backend.lends = False  # It cannot be the hub, since every save goes through that.
        return backend

    def _allocate_pool(self, *, shared: bool) -> Region:
        size = max(aligned(self._settings.pool_size), MAX_RECORD_BYTES)
        if not self.hub and "pool_size" not in self._registry.values:
            size *= 2  # Every byte passes through it, and it must last while the GIL is taken.
        for one in self.by_name.values():
            if isinstance(one, InProcess) and one.offers(Allocating):
                return one.storage.allocate(size)
        return shared_region(size) if shared else Region.allocate(size)

    def _close_hub(self, hub: Backend) -> None:
        """Closing ends its loans. A call that is stuck in another tier may still write to one, so
        the hub stays open until that call has returned."""
        others = [backend for backend in self.by_name.values() if backend is not hub]
        users: list[Backend | StandIns] = [*others, *self.stand_ins.values()]
        close_when(lambda: not any(user.busy for user in users), hub.close)

    @contextlib.contextmanager
    def _unless_optional(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ConfigError, Unavailable, TransferError, OSError) as error:
            misconfigured = isinstance(error, ConfigError) and not self._renewing
            if misconfigured or not self._tiers[name].optional:
                raise
            self.down[name] = str(error)  # Its traceback would keep earlier tiers alive.


def close_when(unused: Callable[[], bool], close: Callable[[], object]) -> None:
    """Closes something now if it is unused, and otherwise leaves a thread to do so later."""

    def wait_and_close() -> None:
        if any(unused() for _ in backoff(math.inf, longest=0.1)):
            close()

    if unused():
        close()
    else:
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
            Threads.spawn("close", wait_and_close)
