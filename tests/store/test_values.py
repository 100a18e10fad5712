"""What goes into `save` comes out of `load`."""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xferkit
from tests.support import DTYPES, eventually, pattern, poisoned, raw, same
from xferkit import InputError, PagedCache


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with xferkit.Connector(file={"path": tmp_path_factory.mktemp("store")}) as connector:
        yield connector


def test_the_design_example_runs(store):
    tensor, out = pattern((3, 5)), poisoned((3, 5))
    assert store.save({"a": tensor}).result() == {"a": True}
    assert store.contains(["a", "b"]) == [True, False]
    loaded = store.load(["a", "b"]).result()
    assert list(loaded) == ["a"] and same(loaded["a"], tensor)
    store.load(["a"], into={"a": out}).result()
    assert same(out, tensor)
    stats = store.stats()
    assert (stats["hits"], stats["misses"], stats["bytes_loaded"]) == (2, 1, 60)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_and_shape_comes_back(shared, dtype):
    shapes = [(), (0,), (3, 0, 2), (1,), (4097,), (2, 3, 5, 7)]
    values = {str(shape): pattern(shape, dtype, seed) for seed, shape in enumerate(shapes)}
    assert all(shared.save(values).result().values())
    loaded = shared.load(values).result()
    assert all(same(loaded[key], value) for key, value in values.items())


@st.composite
def views(draw):
    """A shape, and a way to take a permuted, stepped view of a tensor of that shape."""
    shape = draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    cuts = [slice(draw(st.integers(0, n - 1)), None, draw(st.integers(1, 3))) for n in shape]
    order = draw(st.permutations(range(len(shape))))
    return shape, lambda tensor: tensor[tuple(cuts)].permute(order)


@given(views(), st.sampled_from(DTYPES))
@settings(max_examples=100)
def test_a_strided_view_is_filled_and_nothing_around_it(shared, view, dtype):
    shape, take = view
    source, target, expected = pattern(shape, dtype), poisoned(shape, dtype), poisoned(shape, dtype)
    take(expected).copy_(take(source))
    shared.save({"v": take(source)}).result()
    assert same(shared.load(["v"]).result()["v"], take(source))
    shared.load(["v"], into={"v": take(target)}).result()
    assert raw(take(target)) == raw(take(source))
    assert dtype == torch.bool or raw(target) == raw(expected)


def test_expanded_conjugate_and_trainable_sources_are_saved_by_value(store):
    values = {
        "expanded": torch.arange(3.0).expand(4, 3),
        "conjugate": torch.tensor([1 + 2j, 3 - 4j]).conj(),
        "trainable": torch.ones(3, requires_grad=True) * 2,
    }
    store.save(values).result()
    loaded = store.load(values).result()
    assert all(torch.equal(loaded[key], value) for key, value in values.items())


@given(views(), st.integers(1, 3), st.data())
@settings(max_examples=60)
def test_blocks_move_to_other_blocks_and_pack_like_a_stack(shared, view, layers, data):
    shape, take = view
    ids = st.permutations(range(6)).map(lambda order: order[:3])
    sources, targets = data.draw(ids), data.draw(ids)

    def cache(whole):
        return [torch.vmap(take)(layer) for layer in whole]

    full, empty = pattern((layers, 6, *shape)), poisoned((layers, 6, *shape))
    expected = empty.clone()
    for mine, theirs in zip(cache(expected), cache(full), strict=True):
        mine[targets] = theirs[sources]
    shared.save({"k": PagedCache(cache(full)).blocks(sources)}).result()
    shared.load(["k"], into={"k": PagedCache(cache(empty)).blocks(targets)}).result()
    assert same(empty, expected)
    stacked = torch.stack([layer[sources] for layer in cache(full)])
    assert same(shared.load(["k"]).result()["k"], stacked)


def test_layers_may_differ_in_shape_and_dtype(store):
    kinds = [((4, 2, 8), torch.float16), ((4, 3), torch.float32), ((4, 5), torch.uint8)]
    full, empty = [pattern(*kind) for kind in kinds], [poisoned(*kind) for kind in kinds]
    store.save({"k": PagedCache(full).blocks([3, 1])}).result()
    store.load(["k"], into={"k": PagedCache(empty).blocks([0, 2])}).result()
    assert all(same(e[[0, 2]], f[[3, 1]]) for e, f in zip(empty, full, strict=True))


def test_one_block_of_layers_that_lie_apart_moves_alone(store):
    full = [pattern((4, 50 + layer), torch.uint8, seed=layer) for layer in range(3)]
    empty, expected = ([poisoned(one.shape, torch.uint8) for one in full] for _ in range(2))
    for source, target in zip(full, expected, strict=True):
        target[1] = source[3]
    store.save({"k": PagedCache(full).blocks([3])}).result()
    store.load(["k"], into={"k": PagedCache(empty).blocks([1])}).result()
    assert all(map(same, empty, expected))
    assert same(store.load(["k"]).result()["k"], torch.cat([one[3] for one in full]))


@pytest.mark.parametrize("page", [32 << 10, 24 << 10])
def test_a_few_padded_pages_of_each_layer_are_cut_where_a_record_ends(store, page):
    """The first record ends within a layer, and with the second size within a page."""
    full, empty = (
        pattern((60, 5, page + 64), torch.uint8),
        poisoned((60, 5, page + 64), torch.uint8),
    )
    expected = empty.clone()
    expected[:, [0, 4, 2], :page] = full[:, [3, 0, 4], :page]
    store.save({"k": PagedCache(list(full[..., :page])).blocks([3, 0, 4])}).result()
    store.load(["k"], into={"k": PagedCache(list(empty[..., :page])).blocks([0, 4, 2])}).result()
    assert same(empty, expected)
    assert same(store.load(["k"]).result()["k"], full[:, [3, 0, 4], :page])


def test_a_value_may_be_larger_than_the_pool(root):
    value = pattern((3001, 4099)).t()
    with xferkit.Connector(file={"path": root}, pool_size="1MiB") as connector:
        assert value.nbytes > 4 * connector.stats()["pool_bytes"]
        assert connector.save({"big": value}).result() == {"big": True}
        out = poisoned(value.shape)
        connector.load(["big"], into={"big": out}).result()
        assert same(out, value) and same(connector.load(["big"]).result()["big"], value)
        connector.delete(["big"])
    assert not list(root.glob("records/*/*"))


def test_any_text_is_a_key_and_stays_inside_the_store(store, root):
    keys = ["", "../../up", "/etc/x", "a\0b", "A", "a", "é", "e\u0301", "\ud800", "\n"]
    keys += ["k" * 100_000, "k" * 100_001]
    values = {key: torch.tensor(number) for number, key in enumerate(keys)}
    store.save(values).result()
    assert {key: int(value) for key, value in store.load(keys).result().items()} == {
        key: number for number, key in enumerate(keys)
    }
    assert len(list(root.glob("records/*/*.xfk"))) == len(keys)
    assert [path.name for path in root.parent.iterdir()] == ["store"]


def test_a_save_replaces_a_value_unless_told_not_to(store):
    long, short = pattern((5 << 20,)), pattern((7,))
    store.save({"a": long}).result()
    assert store.save({"a": short}, overwrite=False).result() == {"a": True}
    assert same(store.load(["a"]).result()["a"], long)
    store.save({"a": short}).result()
    assert same(store.load(["a"]).result()["a"], short)


def test_a_finished_future_does_not_keep_its_source_alive(store):
    value = pattern((100,))
    alive, future = weakref.ref(value), store.save({"a": value})
    future.result()
    del value
    eventually(lambda: gc.collect() is not None and alive() is None)


def test_a_cancelled_load_writes_nothing_afterwards(store):
    values = {str(key): pattern((1 << 20,), seed=key) for key in range(32)}
    store.save(values).result()
    out = poisoned((32, 1 << 20))
    future = store.load(values, into=dict(zip(values, out, strict=True)))
    assert future.cancel() or future.done()
    out.zero_()
    assert len(store.load(values).result()) == 32  # Queues behind what is left of the first.
    eventually(lambda: store.stats()["pool_used_bytes"] == 0)
    assert not out.view(torch.uint8).any()


def test_closing_keeps_a_save_in_flight_and_may_be_repeated(root):
    value = pattern((8 << 20,))
    connector = xferkit.Connector(file={"path": root})
    connector.save({"a": value})
    connector.close()
    connector.close()
    with pytest.raises(InputError, match="closed"):
        connector.contains(["a"])
    with xferkit.Connector(file={"path": root}) as again:
        assert same(again.load(["a"]).result()["a"], value)


CACHE = PagedCache([torch.zeros(4, 2)])
BAD_CALLS = {
    "block id 4 is out of range": lambda c: c.save({"x": CACHE.blocks([0, 4])}),
    "block id -1 is out of range": lambda c: c.save({"x": CACHE.blocks([-1])}),
    "flat list of integers": lambda c: CACHE.blocks([0.5]),
    "lists a block twice": lambda c: c.load(["a"], into={"a": CACHE.blocks([1, 1])}),
    "layer 1 has 3 blocks": lambda c: PagedCache([torch.zeros(4, 2), torch.zeros(3, 2)]),
    "one tensor a layer": lambda c: PagedCache([]),
    r"shape \[5\] \(10 bytes\)": lambda c: c.load(["a"], into={"a": poisoned((5,))}).result(),
    r"shape \[7\] \(14 bytes\)": lambda c: c.load(["a"], into={"a": poisoned((7,))}).result(),
    "is bfloat16": lambda c: c.load(["a"], into={"a": poisoned((6,), torch.bfloat16)}).result(),
    "expanded": lambda c: c.load(["a"], into={"a": poisoned((1,)).expand(6)}),
    "not among those to load": lambda c: c.load(["a"], into={"b": poisoned((6,))}),
    "into takes a dict": lambda c: c.load(["a"], into=poisoned((6,))),
    "keys must be a list": lambda c: c.load("a"),
    "a key must be a str": lambda c: c.contains([b"a"]),
    "save takes a dict": lambda c: c.save([poisoned((6,))]),
    "Pass a torch.Tensor": lambda c: c.save({"a": [1, 2]}),
    "Pass a dense tensor": lambda c: c.save({"a": torch.eye(2).to_sparse()}),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_names_its_cause_and_loses_nothing(store, message):
    value = pattern((6,))
    store.save({"a": value}).result()
    with pytest.raises(InputError, match=message):
        BAD_CALLS[message](store)
    assert same(store.load(["a"]).result()["a"], value)


def test_a_view_with_a_quantised_dtype_is_refused(connect):
    view = torch.ones(4, dtype=torch.uint8).view(torch.quint8)
    with pytest.raises(xferkit.InputError, match="quantised"):
        connect("far").save({"a": view})
