"""A checkpoint is read once, however many engines and pods start from it."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from xferkit.vllm import hashes

pytestmark = pytest.mark.vllm


@pytest.fixture
def reads(monkeypatch, tmp_path):
    """The files that have been read. Each read takes long enough for others to meet it."""
    reads, real = [], hashlib.file_digest
    monkeypatch.setattr(hashes, "LARGE_BYTES", 4)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(
        hashlib, "file_digest", lambda *a: reads.append(a[0].name) or time.sleep(0.1) or real(*a)
    )
    return reads


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "model").mkdir()
    (path := tmp_path / "model" / "model.safetensors").write_bytes(b"first")
    return path


def is_hashed_right(path):
    return hashes.hash_files([path]) == {path.name: hashlib.sha256(path.read_bytes()).hexdigest()}


def test_engines_that_start_together_read_it_once(reads, weights):
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_hashed_right, [weights] * 4))
    assert len(reads) == 1


def test_a_new_pod_reads_it_only_if_it_has_changed(reads, weights, monkeypatch, tmp_path):
    assert is_hashed_right(weights)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another home"))
    mounted = weights.parent.rename(tmp_path / "another mount") / weights.name
    assert is_hashed_right(mounted) and len(reads) == 1
    mounted.write_bytes(b"other")
    assert is_hashed_right(mounted) and len(reads) == 2


def test_a_folder_that_takes_no_note_still_works(reads, weights):
    (weights.parent / hashes.NOTES_FOLDER).touch()
    assert is_hashed_right(weights) and is_hashed_right(weights) and len(reads) == 1


def test_a_download_from_the_hub_is_read_only_if_it_has_changed(reads, weights):
    from huggingface_hub._local_folder import write_download_metadata

    write_download_metadata(
        weights.parent, weights.name, "c" * 40, hashlib.sha256(b"first").hexdigest()
    )
    assert is_hashed_right(weights) and not reads
    time.sleep(0.05)  # A file's times are coarser than the clock.
    weights.write_bytes(b"other")
    assert is_hashed_right(weights)


def test_a_file_in_the_hubs_cache_is_known_by_its_content_and_not_its_name(reads, tmp_path):
    (blobs := tmp_path / "models--a--b" / "blobs").mkdir(parents=True)
    (blob := blobs / hashlib.sha256(b"first").hexdigest()).write_bytes(b"first")
    (link := tmp_path / "model.safetensors").symlink_to(blob)
    assert is_hashed_right(link) and is_hashed_right(link) and len(reads) == 1
    link.write_bytes(b"tuned")
    assert is_hashed_right(link)
