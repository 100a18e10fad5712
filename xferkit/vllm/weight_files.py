"""Whether a model's files are what an engine runs, and what names them if they are.

Keys that come from the files are the same at any parallel size, so they are preferred. Where the
files may not be what was loaded, keys come from the resident weights: see `weights.py`.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub

from xferkit.vllm import internals
from xferkit.vllm.hashes import hash_file, hash_files

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
# These read the weight files in the model's folder. Others take weights from a peer, a daemon, a
# cache or a random generator, and nothing is known of a plugin's.
_FORMATS_THAT_READ_FILES = {
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"),
    *("runai_streamer", "runai_streamer_sharded", "sharded_state", "gguf", "bitsandbytes"),
}


class WeightFiles:
    """Those of the model, or of a draft model."""

    def __init__(self, vllm_config: Any, model: Any) -> None:
        self._vllm_config, self._model = vllm_config, model
        self._load = vllm_config.load_config
        if model is not vllm_config.model_config:
            self._load = vllm_config.speculative_config.draft_load_config or self._load
        self.folder = _folder(model, self._load)

    @property
    def are_absent(self) -> bool:
        return self._load.load_format == "dummy" or not self._files()

    def doubt(self) -> str | None:
        """Why they may not be what the engine has loaded. None if they are."""
        load_format = str(self._load.load_format)
        if load_format not in _FORMATS_THAT_READ_FILES:
            return f"the load format is {load_format}"
        if "sharded" in load_format and "pattern" in self._load.model_loader_extra_config:
            return "the loader has a pattern of its own"
        start = internals.start_time_ns(self._vllm_config)
        try:
            if not (files := self._files()):
                return f"{self._model.model} has no weight files on this host"
            changed = self._changed_since_start([*files, *self._indexes()], start)
        except (OSError, ValueError, LookupError) as error:
            return f"its files cannot be read ({error})"
        return f"{changed} has changed since the engine started" if changed else None

    def name(self) -> object | None:
        """Their hashes, or None if they are in doubt before or after they have been read."""
        if self.doubt():
            return None
        files, indexes = self._files(), self._indexes()
        name: object = hash_files(files)
        chosen = filter(None, map(_listed_in, indexes))
        if any(one != set(files) for one in chosen) or len({one.parent for one in files}) > 1:
            # The folder can be read in several ways, so all that decides the way counts too.
            nested = sorted(map(hash_file, files))
            name = [name, nested, hash_files(indexes), str(self._load.load_format)]
        return None if self.doubt() else name

    def _files(self) -> list[Path]:
        if not self.folder or self.folder.is_file():
            return [self.folder] if self.folder else []
        files = [path for path in self.folder.iterdir() if path.suffix in SUFFIXES]
        if self._load.load_format == "pt":
            return sorted(path for path in files if path.suffix == ".pt")
        safetensors = {path for path in files if path.suffix == ".safetensors"}
        for index in self._indexes():
            safetensors.update(_listed_in(index))
        return sorted(safetensors or files)

    def _indexes(self) -> list[Path]:
        return sorted(self.folder.glob("*.safetensors.index.json")) if self.folder else []

    def _changed_since_start(self, files: list[Path], start: int) -> Path | None:
        assert self.folder
        if self.folder.parent.name == "snapshots":
            # The hub's cache is filled during the start. Its files count as changed only if they
            # are no longer what it named them after.
            files = [one for one in files if _change_time(one) > start and not _is_hubs_own(one)]
        else:
            folder = self.folder.absolute()
            files = [*files, *filter(Path.is_symlink, [folder, *folder.parents])]
            # A folder that is renamed into place changes, though its list of files does not.
            if (found := folder.stat()).st_ctime_ns > max(start, found.st_mtime_ns):
                return folder
        return next((path for path in files if _change_time(path) > start), None)


def _folder(model: Any, load_config: Any) -> Path | None:
    source = model.model_weights or model.model
    if os.path.exists(source):
        return Path(source)
    with contextlib.suppress(OSError, ValueError):
        # vLLM has just fetched it. Asking the hub again could find a newer revision.
        cache, commit = load_config.download_dir, model.revision
        commit = getattr(commit, "resolved", commit)  # vLLM has pinned it, if it could.
        cached = huggingface_hub.try_to_load_from_cache(source, "config.json", cache, commit)
        if isinstance(cached, str):
            return Path(cached).parent
        return Path(
            huggingface_hub.snapshot_download(
                source, revision=commit, cache_dir=cache, local_files_only=True
            )
        )
    return None


def _listed_in(index: Path) -> set[Path]:
    """Those of an index's files that are there."""
    names = set(json.loads(index.read_bytes())["weight_map"].values())
    return {path for name in names if (path := index.parent / name).is_file()}


def _change_time(path: Path) -> int:
    """Of a link itself, or of the file that it leads to."""
    own = path.lstat().st_ctime_ns
    return max(own, path.stat().st_ctime_ns) if path.is_file() else own


def _is_hubs_own(path: Path) -> bool:
    """The hub's cache names a file of weights by its SHA-256. An index holds no weights."""
    real = path.resolve()
    return real.parent.name == "blobs" and (path.suffix == ".json" or hash_file(path) == real.name)
