"""Which weights a worker runs right now.

Keys name the weights by the files that the engine started from, and vLLM tells a connector nothing
when they change. So a worker takes a checksum of its weights at the start, and again whenever they
may have changed: after any of vLLM's ways to load weights, after a sleep, and after a reset of the
prefix cache, which must follow a change made in any other way.
"""

import functools
import hashlib
import logging
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch

from xferkit.vllm import callers, identity
from xferkit.vllm.revisions import Step

log = logging.getLogger("xferkit")

_ROW_WORDS = 2048


class Weights:
    """Make it in a call from vLLM's model runner, and use it on the thread that runs the model."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._runner = callers.model_runner()
        # Whether they are the weights that the scheduler's keys name, as of the last `check`.
        self.fit = True
        # The GPU's memory may be unmapped, so nothing may read it.
        self.asleep = False
        self._first: str | None = None
        self._revision = ""
        self._suspect = self._reloaded = False
        self._adapter_files: dict[int, str | None] = {}
        if self._runner is None:
            log.warning("xferkit cannot find vLLM's model, so it will not notice new weights.")
            return
        intercept(self._runner, "reload_weights", self._around_reload)
        for method in ("update_weights", "finish_weight_update"):
            intercept(callers.worker(), method, self._around_reload)
        intercept(self._runner.get_model(), "load_weights", self._around_reload)
        intercept(
            getattr(self._runner, "lora_manager", None), "_load_adapter", self._around_adapter
        )

    @property
    def watched(self) -> bool:
        return self._runner is not None

    def suspect(self) -> None:
        self._suspect = True

    def revision(self) -> str:
        """Empty for the weights that the engine started with, and otherwise their checksum. Call it
        first when vLLM has warmed up. It waits for the device only after `suspect`."""
        if self.watched and not self.asleep and (self._suspect or self._first is None):
            model = self._runner.get_model()
            found = checksum(model)
            if draft := getattr(self._runner, "get_draft_model", lambda: None)():
                found += checksum(draft)
            if self._reloaded and _has_hidden_weights(model):
                self._first, found = "unknown", uuid.uuid4().hex
            self._first = self._first or found
            self._revision = "" if found == self._first else found
            self._suspect = self._reloaded = False
        return self._revision

    def check(self, step: Step) -> list[tuple[int, str]]:
        """Gives what to report. Call it only for a step that needs the weights, since others may
        come while they are not in memory."""
        revision = self.revision()
        self.fit = revision == (step.revisions[self._rank] if step.revisions else "")
        return [(self._rank, revision)] if step.check_weights or not self.fit else []

    def runs_adapter(self, adapter: identity.Adapter | None) -> bool:
        """False if vLLM read this adapter's files when they were other than they are now."""
        return (
            not adapter or self._adapter_files.get(adapter.number, adapter.files) == adapter.files
        )

    def _around_reload(self, load: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return load(*arguments, **keywords)
        finally:
            self._suspect = self._reloaded = True

    def _around_adapter(self, load: Callable[..., Any], lora: Any, *more: Any) -> Any:
        before = identity.adapter_files(lora)
        loaded = load(lora, *more)
        unchanged = before == identity.adapter_files(lora)
        self._adapter_files[lora.lora_int_id] = before if unchanged else None
        return loaded


def checksum(model: torch.nn.Module) -> str:
    """Reads every weight where it lies, and brings only a few sums of each to the host.

    Each weight is summed by rows and by columns of words, and each sum counts by its position. So
    any one change shows, and so does any swap.
    """
    sums = []
    with torch.inference_mode():
        for weight in _plain_tensors(model):
            for words in _as_words(weight):
                totals = torch.cat([words.sum(0), words.sum(1)])
                places = torch.arange(1, 2 * len(totals), 2, device=totals.device)
                sums.append(((totals ^ (totals >> 29)) * places).sum())
        devices = sorted({one.device for one in sums}, key=str)
        found = [torch.stack([one for one in sums if one.device == d]).tolist() for d in devices]
    return hashlib.sha256(repr(found).encode()).hexdigest()


def _plain_tensors(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    todo: list[Any] = [weight for _, weight in sorted(model.named_parameters(), key=lambda p: p[0])]
    while todo:
        weight = todo.pop()
        if hasattr(weight, "__tensor_flatten__"):  # Some quantised weights wrap several tensors.
            todo += [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
        elif weight.numel() and not weight.is_meta:
            yield weight.data


def _as_words(weight: torch.Tensor) -> Iterator[torch.Tensor]:
    """Its bytes as matrices of integers: full rows of 64-bit words, and then any rest."""
    # In the order of memory, so that a transposed weight needs no copy.
    order = sorted(range(weight.dim()), key=weight.stride, reverse=True)
    data = weight.permute(order).contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) // (8 * _ROW_WORDS) * 8 * _ROW_WORDS
    if whole:
        yield data[:whole].view(torch.int64).view(-1, _ROW_WORDS)
    if whole < len(data):
        yield data[whole:].view(1, -1)


def _has_hidden_weights(model: torch.nn.Module) -> bool:
    """Some CPU kernels keep a weight in memory of their own, and leave an empty tensor."""
    return any(
        name.endswith(".weight") and not one.numel() for name, one in model.named_parameters()
    )


def intercept(owner: object, method: str, around: Callable[..., Any]) -> None:
    if real := getattr(owner, method, None):
        setattr(owner, method, functools.wraps(real)(functools.partial(around, real)))
