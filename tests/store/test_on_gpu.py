"""CUDA tensors through the public surface."""

import pytest
import torch

import xferkit
from tests.plugins.uva.streams import stalled
from tests.support import DTYPES, pattern, poisoned, same

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["file", "memory"])
def connector(request, tmp_path, shm_path):
    options = {"file": {"path": tmp_path}, "memory": {"directory": shm_path, "capacity": "256MiB"}}
    name = request.param
    with xferkit.Connector(storage=name, pool_size="32MiB", **{name: options[name]}) as connector:
        yield connector


def cache(seed=None, layers=4, blocks=32):
    shape = (layers, blocks, 8, 16, 256)
    whole = poisoned(shape) if seed is None else pattern(shape, seed=seed)
    return xferkit.PagedCache(list(whole.cuda()))


def warm(connector, blocks):
    """Loading a kernel for the first time may wait for the whole device."""
    connector.save({"warm": blocks}).result()
    connector.load(["warm"], into={"warm": blocks}).result()


def test_a_save_behind_a_slow_writer_stores_the_final_values(connector):
    kv, final = cache(0), cache(1)
    warm(connector, kv.blocks([3, 9]))
    with torch.cuda.stream(torch.cuda.Stream()), stalled():
        for layer, values in zip(kv.layers, final.layers, strict=True):
            layer.copy_(values)
        saving = connector.save({"k": kv.blocks([3, 9])})
    assert saving.result() == {"k": True}
    stored = connector.load(["k"]).result()["k"]
    assert same(stored, torch.stack([layer[[3, 9]] for layer in final.layers]))


def test_a_load_does_not_disturb_an_earlier_reader(connector):
    kv, stored = cache(0), cache(1)
    before, seen = kv.layers[2].clone(), torch.empty_like(kv.layers[2])
    warm(connector, stored.blocks([0, 1]))
    with stalled():
        seen.copy_(kv.layers[2])
        loading = connector.load(["warm"], into={"warm": kv.blocks([5, 6])})
    assert list(loading.result()) == ["warm"]
    assert same(seen, before)
    assert same(kv.layers[2][5:7], stored.layers[2][:2])


def test_a_copy_does_not_queue_behind_the_callers_later_work(connector):
    kv = cache(0)
    warm(connector, kv.blocks([1]))
    saving = connector.save({str(i): kv.blocks([i]) for i in range(32)})
    with stalled():
        assert all(saving.result().values())


def test_every_dtype_goes_between_the_gpu_and_the_cpu(connector):
    values = {str(d): pattern((37, 129), d, device="cuda").t() for d in DTYPES}
    values |= {"large": pattern((5, 1_000_003), device="cuda"), "empty": torch.empty(0).cuda()}
    assert all(connector.save(values).result().values())
    on_cpu = connector.load(values).result()
    assert all(same(on_cpu[key], value) for key, value in values.items())
    connector.save(on_cpu).result()
    into = {key: poisoned(value.shape, value.dtype, "cuda") for key, value in values.items()}
    assert len(connector.load(values, into=into).result()) == len(values)
    assert all(same(into[key], value) for key, value in values.items())


def test_hundreds_of_layers_with_a_block_a_key(connector):
    def heads(whole):
        return xferkit.PagedCache([layer[:, :, head] for layer in whole for head in range(8)])

    source = pattern((40, 24, 16, 8, 256), device="cuda")
    target = poisoned(source.shape, device="cuda")
    ours, theirs = heads(source), heads(target)
    connector.save({str(i): ours.blocks([i]) for i in range(24)}).result()
    into = {str(i): theirs.blocks([23 - i]) for i in range(24)}
    assert len(connector.load(into, into=into).result()) == 24
    assert same(target.view(torch.int16).flip(1), source.view(torch.int16))


def test_a_flipped_byte_is_a_counted_miss_that_leaves_the_blocks_alone(tmp_path):
    kv, out = cache(0), cache()
    with xferkit.Connector(file={"path": tmp_path}) as connector:
        connector.save({"k": kv.blocks([1])}).result()
        [path] = [one for one in (tmp_path / "records").rglob("*") if one.is_file()]
        data = bytearray(path.read_bytes())
        data[100_000] ^= 1
        path.write_bytes(data)
        assert connector.load(["k"], into={"k": out.blocks([1])}).result() == {}
        assert connector.stats()["corrupt"] == 1
    assert all(map(same, out.layers, cache().layers))


def test_a_failed_pin_names_the_size_and_the_remedy():
    from xferkit_plugins.uva import cuda

    with pytest.raises(xferkit.Unavailable, match=r"cannot pin 8192 bytes.*Lower pool_size"):
        cuda.gpu().pin(4096, 8192)
    assert torch.ones(1, device="cuda").item() == 1
