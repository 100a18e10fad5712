"""Which weights and adapters a worker runs right now.

vLLM tells a connector nothing when they change. So a worker takes a checksum of its weights at the
start, and again whenever they may have changed: when its scheduler says so (see `revisions.py`),
and after the model's own `load_weights`, which a trainer in the same process may call.
"""

import hashlib
import logging
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from xferkit.vllm import identity, internals
from xferkit.vllm.hashes import digest
from xferkit.vllm.revisions import Revision, Step

log = logging.getLogger("vllm.xferkit")

_ROW_WORDS = 2048

NamedWeights = Iterable[tuple[str, torch.Tensor]]


class Weights:
    """Make it in a call from vLLM's worker, and use it on the thread that runs the model."""

    def __init__(self, vllm_config: Any, weights_id: str | None, rank: int) -> None:
        self._vllm_config, self._rank = vllm_config, rank
        self._worker = internals.Rank(vllm_config)
        # Whether they are the weights that the scheduler's keys name, as of the last `check`.
        self.fit = True
        doubt = None if weights_id else identity.doubt_about_files(vllm_config)
        if not (weights_id or doubt) and self._worker.reads_other_files:
            doubt = "the model reads weights from beyond its own folder"
        if doubt:
            log.info("xferkit's keys come from a checksum of the resident weights, since %s", doubt)
        self._starts_as_configured = not doubt
        self._configured_checksum: str | None = None
        self._revision: Revision | None = None
        self._suspect, self._written = True, bool(doubt)
        # Stands in for weights that no checksum can see, once they may have been written.
        self._unseen = ""
        # The state of each adapter's files when vLLM read them: by its id, and by its name. vLLM's
        # caches go by the name, so for that there are all states since they were last reset.
        self._adapter_files: dict[int, str | None] = {}
        self._files_by_name: dict[str, list[str | None]] = {}
        self._worker.before_weights_load(lambda: self.suspect(written=True))
        self._worker.around_adapter_loads(self._around_adapter_load)

    @property
    def model(self) -> Any:
        return self._worker.model

    def suspect(self, *, written: bool) -> None:
        self._suspect, self._written = True, self._written or written

    def revision(self) -> Revision:
        """Call it first when vLLM has warmed up. It waits for the device only after `suspect`."""
        if self._revision and not self._suspect:
            return self._revision
        if self._written and _has_hidden_weights(self._worker.model):
            self._unseen = uuid.uuid4().hex
        found = self._checksum() + self._unseen
        self._suspect = self._written = False
        if self._revision is None and self._starts_as_configured:
            self._configured_checksum, self._revision = found, Revision(0, found, True)
        elif self._revision is None or self._revision.checksum != found:
            number = self._revision.number + 1 if self._revision else 1
            self._revision = Revision(number, found, found == self._configured_checksum)
        return self._revision

    def check(self, step: Step) -> list[tuple[int, Revision]]:
        """Gives what to report. Call it only for a step that needs the weights, since others may
        come while they are not in memory."""
        if step.check_weights:
            self.suspect(written=step.weights_written)
        revision = self.revision()
        self.fit = revision.number == step.revisions[self._rank]
        return [(self._rank, revision)] if step.check_weights or not self.fit else []

    def runs_adapter(self, adapter: identity.Adapter | None) -> bool:
        """False if vLLM read this adapter's files when they were other than they are now, or if
        its caches may hold what other files of that name have computed."""
        if adapter is None:
            return True
        read = self._adapter_files.get(adapter.number, adapter.files)
        return {read, *self._files_by_name.get(adapter.name, ())} == {adapter.files}

    def cache_was_reset(self) -> None:
        for states in self._files_by_name.values():
            del states[:-1]

    def _checksum(self) -> str:
        found = checksum(self._worker.model.named_parameters())
        if draft := self._worker.draft_model:
            found += checksum(draft.named_parameters())
        layers = self._vllm_config.compilation_config.static_forward_context
        scales = {name: internals.kv_scales(layer) for name, layer in layers.items()}
        scaled = {name: own for name, own in scales.items() if not set(own) <= {None, 1.0}}
        return found + digest(scaled) if scaled else found

    def _around_adapter_load(self, load: Callable[[Any], Any], lora: Any) -> Any:
        before = identity.adapter_files(lora)
        loaded = load(lora)
        is_known = internals.is_read_from_files(lora) and before == identity.adapter_files(lora)
        state = self._adapter_files[lora.lora_int_id] = before if is_known else None
        earlier = self._files_by_name.get(lora.lora_name, [])
        self._files_by_name[lora.lora_name] = [*(one for one in earlier if one != state), state]
        return loaded


def checksum(weights: NamedWeights) -> str:
    """Reads every weight where it lies, and brings only a few sums of each to the host.

    Each weight is summed by rows and by columns of words, and each sum counts by its position. So
    any one change shows, and so does any swap.
    """
    sums = []
    with torch.inference_mode():
        for weight in _plain_tensors(weights):
            for words in _as_words(weight):
                totals = torch.cat([words.sum(0), words.sum(1)])
                places = torch.arange(1, 2 * len(totals), 2, device=totals.device)
                sums.append(((totals ^ (totals >> 29)) * places).sum())
        devices = sorted({one.device for one in sums}, key=str)
        found = [torch.stack([one for one in sums if one.device == d]).tolist() for d in devices]
    return hashlib.sha256(repr(found).encode()).hexdigest()


def _plain_tensors(weights: NamedWeights) -> Iterator[torch.Tensor]:
    for _, weight in sorted(weights, key=lambda pair: pair[0], reverse=True):
        for tensor in internals.plain_tensors(weight):
            if tensor.numel() and not tensor.is_meta:
                yield tensor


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
