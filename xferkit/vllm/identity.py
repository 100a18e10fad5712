"""What a model is, by content: two instances share bytes only if all of this is equal."""

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import vllm

from xferkit import ConfigError, Tag, Threads
from xferkit.vllm.hashes import digest as digest
from xferkit.vllm.hashes import hash_files, signature

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
# These say where a config came from, not what it computes.
_INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version", "name_or_path"}
_MULTIMODAL = (
    "media_io_kwargs",
    "mm_processor_kwargs",
    "mm_encoder_attn_dtype",
    "video_pruning_rate",
    "video_pruning_method",
)
_DRAFTING = ("parallel_drafting", "prefill_context_kv_only")
_PROCESSOR_FILES = "*process*_config.json"
_ADAPTER_SECONDS = 1.0
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/[^/]+/?")


def describe_model(vllm_config: Any, weights_id: str | None) -> dict[str, str]:
    """A digest for each thing that changes a model's outputs, so that errors can name it."""
    model = vllm_config.model_config
    facts = {
        "weights": weights_id or _weights(vllm_config),
        "model config": [
            _plain(model.hf_config.to_dict()),
            _stretched(model) and model.max_model_len,
            model.disable_sliding_window,
        ],
        "dtype": model.dtype,
        "quantisation": [model.quantization, getattr(model, "quantization_config", None)],
        # A release may change how a kernel packs its pages, and nothing else would show it.
        "vLLM version": vllm.__version__.split(".")[:2],
    }
    if multimodal := model.multimodal_config:
        folder = _folder(vllm_config, model)
        files = sorted(folder.glob(_PROCESSOR_FILES)) if folder else []
        options = [getattr(multimodal, name, None) or None for name in _MULTIMODAL]
        facts["media processing"] = [options, hash_files(files)]
    return {name: digest(fact) for name, fact in facts.items()}


def describe_draft(vllm_config: Any, draft: Any) -> str:
    """A digest of all that a draft model's KV depends on, beside the model that it drafts for."""
    speculative = vllm_config.speculative_config
    apart = draft.model != vllm_config.model_config.model  # MTP lies among the model's weights.
    return digest(
        [
            speculative.method,
            _plain(draft.hf_config.to_dict()),
            [draft.dtype, draft.quantization, draft.max_model_len if _stretched(draft) else None],
            (hash_files(_weight_files(vllm_config, draft)) or draft.model) if apart else None,
            [getattr(speculative, name, None) for name in _DRAFTING],
            vllm_config.num_hash_lookahead_tokens,
        ]
    )


def revised(model: Mapping[str, str], revisions: Sequence[str]) -> dict[str, str]:
    """Weights that have changed since the start are known by each rank's checksum."""
    if not any(revisions):
        return dict(model)
    return {**model, "weights": digest([one or model["weights"] for one in revisions])}


def label(vllm_config: Any, identity: Mapping[str, str]) -> str:
    """Starts every key, so that people can tell a store's models apart."""
    return f"{vllm_config.model_config.hf_config.model_type}-{digest(identity)[:16]}"


def tag(vllm_config: Any, salt: str | None = None, *, shared: bool = False) -> Tag:
    """Names the model as it was given to vLLM, and also as it is served."""
    model = vllm_config.model_config
    name = getattr(model, "model_weights", None) or model.model
    if snapshot := _SNAPSHOT.fullmatch(name):  # Offline, vLLM puts this path in place of the name.
        name = snapshot[1].replace("--", "/")
    aliases = filter(None, [model.served_model_name, name.rstrip("/")])
    return Tag.of(name, salt=salt, aliases=list(aliases), shared=shared)


def difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """The parts of two identities that differ, as text. Empty if none does."""
    return ", ".join(name for name in ours if ours[name] != theirs.get(name))


def refuse_if_different(peer: str, ours: Mapping[str, str], theirs: Mapping[str, str]) -> None:
    if different := difference(ours, theirs):
        raise ConfigError(
            f"peer {peer!r} differs from this instance in: {different}. Run both with the same "
            "model and settings, or take it out of peers."
        )


class Adapter(NamedTuple):
    """A LoRA adapter: vLLM's id for it, and digests of its content and of its files' times."""

    number: int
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
            content = digest([hash_files(files), getattr(lora, "is_3d_lora_weight", False)])
            has_weights = any(path.suffix in _WEIGHT_SUFFIXES for path in files)
            if has_weights and state and state == adapter_files(lora):
                adapter = Adapter(lora.lora_int_id, content, state)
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


def _adapter_paths(lora: Any) -> list[Path]:
    from vllm.lora.utils import get_adapter_absolute_path

    folder = Path(get_adapter_absolute_path(lora.lora_path))
    return sorted(path for path in folder.glob("adapter_*") if path.is_file())


def _stretched(model: Any) -> re.Match[str] | None:
    """These kinds of rope choose their frequencies by the longest sequence allowed."""
    text = json.dumps(_plain(model.hf_config.to_dict()), default=str)
    return re.search(r'type": "(longrope|su|dynamic|\w*yarn)"', text)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(k): _plain(v) for k, v in value.items() if k not in _INCIDENTAL}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return [_plain(one) for one in value] if isinstance(value, list | tuple) else value


def _folder(vllm_config: Any, model: Any) -> Path | None:
    source = getattr(model, "model_weights", None) or model.model
    if os.path.exists(source):
        return Path(source)
    import huggingface_hub

    with contextlib.suppress(OSError, ValueError):
        # vLLM has just fetched it. Asking the hub again could find a newer revision.
        cached = huggingface_hub.try_to_load_from_cache(
            source, "config.json", vllm_config.load_config.download_dir, model.revision
        )
        if isinstance(cached, str):
            return Path(cached).parent
        return Path(
            huggingface_hub.snapshot_download(
                source,
                revision=model.revision,
                cache_dir=vllm_config.load_config.download_dir,
                local_files_only=True,
            )
        )
    return None


def _weight_files(vllm_config: Any, model: Any) -> list[Path]:
    load_format = str(vllm_config.load_config.load_format)
    if load_format == "dummy" or not (source := _folder(vllm_config, model)):
        return []
    listed = [source] if source.is_file() else sorted(source.iterdir())
    files = [path for path in listed if path.suffix in _WEIGHT_SUFFIXES]
    safetensors = [path for path in files if path.suffix == ".safetensors"]
    return safetensors if safetensors and load_format != "pt" else files


def _weights(vllm_config: Any) -> object:
    if not (files := _weight_files(vllm_config, vllm_config.model_config)):
        raise ConfigError(
            f"xferkit found no weight files for {vllm_config.model_config.model} (load format "
            f"{vllm_config.load_config.load_format}), so it cannot tell these weights from others. "
            "Set weights_id to a name that changes whenever they do."
        )
    return hash_files(files)
