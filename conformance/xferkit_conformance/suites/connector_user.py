"""Uses a whole connector as an application does. Values are named so that a peer can make them."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import attrs
import torch

from xferkit_conformance.data import expect_bytes
from xferkit_conformance.failures import Raised, expect
from xferkit_conformance.suites import streams
from xferkit_conformance.suites.common import HOST
from xferkit_conformance.suites.values import LAYOUTS, Sample, Value, flat
from xferkit_conformance.trial import SLOW_START, Trial


@attrs.frozen
class SeededValue:
    """A value: the name of a layout or a number of bytes, and the seed of its contents."""

    kind: str | int
    seed: int


def new_items(trial: Trial, kinds: Sequence[str | int]) -> dict[str, SeededValue]:
    """A value of each kind, under a new key that also serves as the id of a push."""
    keys = trial.keys(*map(str, range(len(kinds))))
    return {key: SeededValue(kind, trial.seed()) for key, kind in zip(keys, kinds, strict=True)}


class _User:
    def __init__(self, trial: Trial, device: str | None, **config: Any) -> None:
        self._trial = trial
        self.device = device or device_of(trial)
        self.connector = trial.connector(**config)

    def _blank(self, item: SeededValue) -> Sample:
        if isinstance(item.kind, int):
            return flat(item.kind, self.device)
        return Sample.of(item.kind, LAYOUTS[item.kind], self.device)

    def _samples(
        self, items: Mapping[str, SeededValue], late: bool, poisoned: bool
    ) -> dict[str, Sample]:
        """`late` ones get their bytes, or their poison, from kernels that are still queued."""
        samples = {key: self._blank(item) for key, item in items.items()}
        for key, sample in samples.items():
            sample.fill(None if poisoned else items[key].seed)
        if late:
            _refill_late(list(samples.values()))
        return samples

    def _sources(self, items: Mapping[str, SeededValue], late: bool = False) -> dict[str, Value]:
        return {key: one.value for key, one in self._samples(items, late, poisoned=False).items()}

    def _packed(self, item: SeededValue) -> bytes:
        return self._blank(item).fill(item.seed)

    def wait(self, future: Future[Any], what: str) -> Any:
        with self._trial.watchdog.watching(what, SLOW_START):
            return future.result()


class StoreUser(_User):
    def __init__(self, trial: Trial, device: str | None = None) -> None:
        config: dict[str, Any] = {"tier_timeout": trial.timeout}
        if "storage" not in trial.setup.hooks:
            config |= {"storage": "file", "file": {"path": trial.setup.folder / "store"}}
            config["helpers"] = False  # The tier is not under test, and a helper is slow to start.
        super().__init__(trial, device, **config)

    def save(self, items: Mapping[str, SeededValue], late: bool = False) -> None:
        saved = self.wait(self.connector.save(self._sources(items, late)), "a save")
        stored = list(saved.values())
        expect(all(stored), f"a save stored {stored.count(True)} of {len(items)} values")

    def load(self, keys: Sequence[str], into: Mapping[str, Value] | None = None) -> Any:
        return self.wait(self.connector.load(keys, into), "a load")

    def delete(self, keys: Sequence[str]) -> None:
        self.connector.delete(keys)

    def expect(
        self, items: Mapping[str, SeededValue | None], when: str, late: bool = False
    ) -> None:
        """None stands for an absent key."""
        stored = {key: item for key, item in items.items() if item}
        into = self._samples(stored, late, poisoned=True)
        values = {key: sample.value for key, sample in into.items()}
        found = self.load(list(items), values)
        expect(
            found.keys() == into.keys(), f"{when}: {len(found)} hits for {len(into)} stored keys"
        )
        for key, sample in into.items():
            sample.expect(self._packed(stored[key]), f"loaded {when}")
        there = self.connector.contains(list(items))
        expect(there == [key in into for key in items], f"{when}: contains() is unlike load()")

    def expect_one_of(self, key: str, items: Sequence[SeededValue], when: str) -> None:
        """It is a miss, or all of one of these."""
        for tensor in self.load([key]).values():
            whole = map(self._packed, items)
            expect(tensor.numpy().tobytes() in whole, f"a load gave a mixture of saves {when}")

    def rewrite_repeatedly(self, key: str, items: Sequence[SeededValue]) -> None:
        for values in itertools.cycle([self._sources({key: item}) for item in items]):
            self.wait(self.connector.save(values), "a save")


class PushUser(_User):
    def __init__(
        self, trial: Trial, device: str | None = None, port: int = 0, timeout: float | None = None
    ) -> None:
        config: dict[str, Any] = {"transport": "tcp", "listen": f"{HOST}:{port}"}
        config |= {"pool_size": "8MiB", "hold_timeout": SLOW_START * trial.timeout}
        if timeout:
            config["timeout"] = timeout
        super().__init__(trial, device, **config)

    def address(self) -> str:
        return self.connector.address

    def push(self, items: Mapping[str, SeededValue], to: str, late: bool = False) -> None:
        values = self._sources(items, late)
        for future in [self.connector.push(id, value, to=to) for id, value in values.items()]:
            self.wait(future, "a push")

    def attempt(self, items: Mapping[str, SeededValue], to: str) -> bool:
        with contextlib.suppress(Raised):
            self.push(items, to)
            return True
        return False

    def flood(self, item: SeededValue, to: str) -> None:
        """Pushes it again and again, each time under the next number, until a push fails."""
        (value,) = self._sources({"": item}).values()
        with contextlib.suppress(Raised):
            for number in itertools.count():
                self.wait(self.connector.push(f"flood {number}", value, to=to), "a push")

    def expect(self, items: Mapping[str, SeededValue], when: str, late: bool = False) -> None:
        into = self._samples(items, late, poisoned=True)
        limit = (SLOW_START - 1) * self._trial.timeout
        futures = {id: self.connector.receive(id, into[id].value, timeout=limit) for id in items}
        for id, future in futures.items():
            self.wait(future, "a receive")
            into[id].expect(self._packed(items[id]), f"received {when}")

    def drain(self, item: SeededValue) -> None:
        """Receives a flood, until a push fails. Whatever is delivered must be right."""
        packed = self._packed(item)
        for number in itertools.count():
            try:
                tensor = self.wait(self.connector.receive(f"flood {number}"), "a receive")
            except Raised:
                return
            expect_bytes(tensor.numpy().tobytes(), packed, f"push {number} of a flood")


def device_of(trial: Trial) -> str:
    """Where a rule's values live: with the staging plugin under test, or else on the CPU."""
    if "staging" not in trial.setup.hooks:
        return "cpu"
    with contextlib.closing(trial.open("staging")) as staging:
        return staging.device_type


def _refill_late(samples: Sequence[Sample]) -> None:
    """Poisons them now, and puts their bytes back after a slow kernel."""
    with torch.inference_mode():
        saved = [sample.backing.clone() for sample in samples]
        for sample in samples:
            sample.fill(None)
        streams.stall(0.2)
        for sample, contents in zip(samples, saved, strict=True):
            sample.backing.copy_(contents)
