"""What a model is, by content: two instances share bytes only if all of this is equal."""

import contextlib
import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import vllm

from xferkit import Config, Tag, Threads
from xferkit.vllm.hashes import digest, hash_files, signature
from xferkit.vllm.namespaces import VERSION, Namespace
from xferkit.vllm.startup import Survey
from xferkit.vllm.weight_files import SUFFIXES, WeightFiles

# These say where a config came from, not what it computes.
_INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version", "name_or_path"}
_MULTIMODAL = (
    "media_io_kwargs",
    "mm_processor_kwargs",
    "mm_encoder_attn_dtype",
    "video_pruning_rate",
    "video_pruning_method",
)
# These guess from the tokens alone, and so change no KV.
_DRAFTERS_WITHOUT_MODEL = ("ngram", "ngram_gpu", "suffix")
_PROCESSOR_FILES = "*process*_config.json"
_ADAPTER_SECONDS = 1.0
_NEWER_VERSIONS = 10
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/[^/]+/?")
# In place of the digest of weights that only the ranks' checksums can name.
RESIDENT = "resident"


def describe_model(vllm_config: Any, weights_id: str | None) -> dict[str, str]:
    """A digest for each thing that changes a model's outputs, so that errors can name it."""
    model = vllm_config.model_config
    files = WeightFiles(vllm_config, model)
    weights = weights_id or files.name()
    facts = {
        "model config": [
            _plain(model.hf_config.to_dict()),
            _rope_length(model),
            model.disable_sliding_window,
        ],
        "dtype": model.dtype,
        "quantisation": [model.quantization, model.quantization_config],
        # A release may change how a kernel packs its pages, and nothing else would show it.
        VERSION: vllm.__version__.split(".")[:2],
    }
    if multimodal := model.multimodal_config:
        processors = sorted(files.folder.glob(_PROCESSOR_FILES)) if files.folder else []
        options = [getattr(multimodal, name) or None for name in _MULTIMODAL]
        facts["media processing"] = [options, hash_files(processors)]
    digests = {name: digest(fact) for name, fact in facts.items()}
    return {"weights": digest(weights) if weights else RESIDENT, **digests}


def describe_kv(vllm_config: Any, settings: Any) -> dict[str, str]:
    """The same, with all that a draft model's KV depends on."""
    described = describe_model(vllm_config, settings.weights_id)
    if not (draft := draft_model(vllm_config)):
        return described
    speculative, weights = vllm_config.speculative_config, None
    if files := _draft_files(vllm_config):
        weights = draft.model if settings.weights_id and files.are_absent else files.name()
        if not weights:
            described["weights"] = RESIDENT
    # A prefill instance with this setting computes the KV that its decode instance would.
    only_context = speculative.prefill_context_kv_only and not settings.transport
    described["draft model"] = digest(
        [
            speculative.method,
            _plain(draft.hf_config.to_dict()),
            [draft.dtype, draft.quantization, _rope_length(draft)],
            weights,
            [speculative.parallel_drafting, only_context],
            vllm_config.num_hash_lookahead_tokens,
        ]
    )
    return described


def draft_model(vllm_config: Any) -> Any:
    """The config of the model that drafts tokens, if one does."""
    speculative = vllm_config.speculative_config
    if speculative and speculative.method not in _DRAFTERS_WITHOUT_MODEL:
        return speculative.draft_model_config
    return None


def doubt_about_files(vllm_config: Any) -> str | None:
    """Why the files of the model or of its drafter may not be what this process has loaded."""
    drafts = _draft_files(vllm_config)
    doubt = WeightFiles(vllm_config, vllm_config.model_config).doubt()
    return doubt or (drafts.doubt() if drafts else None)


def label(vllm_config: Any, identity: Mapping[str, str]) -> str:
    """Starts every key, so that people can tell a store's models apart."""
    return f"{vllm_config.model_config.hf_config.model_type}-{digest(identity)[:16]}"


def namespace(
    vllm_config: Any, cache: str, model: Mapping[str, str], more: Mapping[str, str] | None = None
) -> Namespace:
    """`more` has the parts that keys depend on beside the model."""
    return Namespace.of(cache, label(vllm_config, model), _version(), {**model, **(more or {})})


def survey(
    vllm_config: Any,
    config: Config,
    tiers: Sequence[str],
    ours: Namespace,
    model: Mapping[str, str],
) -> Survey | None:
    """Starts to look for the model's other namespaces, in one engine on each host."""
    if not tiers or vllm_config.parallel_config.data_parallel_rank_local:
        return None
    # Older records do not say which vLLM saved them, but their label can be guessed.
    major, minor = _version()
    versions = {
        label(vllm_config, {**model, VERSION: digest([str(major), str(other)])}): f"{major}.{other}"
        for other in range(minor + _NEWER_VERSIONS)
    }
    return Survey(config, tiers, ours, tag(vllm_config).model, versions)


def tag(vllm_config: Any, salt: str | None = None, within: Namespace | None = None) -> Tag:
    """Names the model as it was given to vLLM, and also as it is served."""
    model = vllm_config.model_config
    name = model.model_weights or model.model
    if snapshot := _SNAPSHOT.fullmatch(name):  # Offline, vLLM puts this path in place of the name.
        name = snapshot[1].replace("--", "/")
    aliases = filter(None, [model.served_model_name, name.rstrip("/")])
    space, fingerprint = (within.name, within.fingerprint) if within else ("", b"")
    return Tag.of(name, salt=salt, aliases=list(aliases), namespace=space, fingerprint=fingerprint)


def difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """The parts of two identities that differ, as text. Empty if none does."""
    return ", ".join(name for name in ours if ours[name] != theirs.get(name))


class Adapter(NamedTuple):
    """A LoRA adapter: its id and name in vLLM, and digests of its content and its files' times."""

    number: int
    name: str
    content: str
    files: str


class Adapters:
    """The content of LoRA adapters, read on a thread of its own."""

    def __init__(self) -> None:
        self._reader = Threads("adapters", 1)
        self._reading: dict[tuple[int, str], tuple[float, Future[Adapter | None]]] = {}
        self._seen: dict[object, Adapter | None] = {}  # The reader's.

    def read(self, lora: Any) -> Future[Adapter | None]:
        """Gives None if it is unknown what vLLM holds under this adapter's id or name. Once its
        files have changed, vLLM's own cache may hold KV of the old ones until that is reset.

        A worker checks that it runs the files that a result names, so a recent one will do."""
        key, now = (lora.lora_int_id, lora.lora_path), time.monotonic()
        good_until, reading = self._reading.get(key, (0.0, None))
        if reading is None or (reading.done() and now > good_until):
            self._reading[key] = (math.inf, reading := self._reader.submit(self._read, lora))
        elif reading.done():
            self._reading[key] = (min(good_until, now + _ADAPTER_SECONDS), reading)
        return reading

    def forget(self) -> None:
        """Call it when vLLM's caches have been reset."""
        self._reading.clear()
        self._reader.submit(self._seen.clear)

    def close(self) -> None:
        self._reader.close(timeout=1)

    def _read(self, lora: Any) -> Adapter | None:
        adapter = None
        with contextlib.suppress(OSError):
            files, state = _adapter_paths(lora), adapter_files(lora)
            content = digest([hash_files(files), lora.is_3d_lora_weight])
            has_weights = any(path.suffix in SUFFIXES for path in files)
            if has_weights and state and state == adapter_files(lora):
                adapter = Adapter(lora.lora_int_id, lora.lora_name, content, state)
        for name in (lora.lora_int_id, lora.lora_name):
            first = self._seen.setdefault(name, adapter)
            if not (first and adapter and first.content == adapter.content):
                adapter = self._seen[name] = None
        return adapter


def adapter_files(lora: Any) -> str | None:
    """Changes whenever one of the adapter's files does."""
    try:
        return digest([signature(path) for path in _adapter_paths(lora)])
    except OSError:
        return None


def _version() -> tuple[int, int]:
    major, minor = vllm.__version__.split(".")[:2]
    return int(major), int(minor)


def _adapter_paths(lora: Any) -> list[Path]:
    from vllm.lora.utils import get_adapter_absolute_path

    folder = Path(get_adapter_absolute_path(lora.lora_path))
    return sorted(path for path in folder.glob("adapter_*") if path.is_file())


def _rope_length(model: Any) -> int | None:
    """These kinds of rope choose their frequencies by the longest sequence allowed."""
    text = json.dumps(_plain(model.hf_config.to_dict()), default=str)
    is_stretched = re.search(r'type": "(longrope|su|dynamic|\w*yarn)"', text)
    return model.max_model_len if is_stretched else None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(k): _plain(v) for k, v in value.items() if k not in _INCIDENTAL}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return [_plain(one) for one in value] if isinstance(value, list | tuple) else value


def _draft_files(vllm_config: Any) -> WeightFiles | None:
    """None also for MTP, which lies among the model's weights."""
    draft = draft_model(vllm_config)
    is_apart = draft and draft.model != vllm_config.model_config.model
    return WeightFiles(vllm_config, draft) if is_apart else None
