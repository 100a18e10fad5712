import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xferkit
from tests.plugins.uva.streams import stalled
from tests.support import DTYPES, same
from xferkit_plugins.uva import (
    FusedStagedWriter,
    StagedWriteTensor,
    UvaBackedTensor,
    UvaBuffer,
    UvaBufferPool,
    buffers,
    writes,
)

ROWS, COLUMNS = 4, 9
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FORMS = [list, tuple, iter, np.array, torch.tensor]


@pytest.fixture
def kernel_device(gpu, monkeypatch):
    """A device on which writes are applied by the kernel, be it an interpreted one."""
    monkeypatch.setattr(writes, "find_gpu", lambda _: gpu)
    return gpu.device


@st.composite
def write(draw):
    start = draw(st.integers(0, COLUMNS))
    values = draw(st.lists(st.integers(0, 15), max_size=COLUMNS - start))
    return draw(st.integers(0, ROWS - 1)), start, values, draw(st.sampled_from(FORMS))


def check_against_indexing(device, dtypes, steps, in_uva=False):
    tensors = [StagedWriteTensor((ROWS, COLUMNS), d, device, 2, in_uva) for d in dtypes]
    models = [torch.zeros((ROWS, COLUMNS), dtype=dtype) for dtype in dtypes]
    fused = FusedStagedWriter(device, 4)
    for step in steps:
        for tensor, model in zip(tensors, models, strict=True):
            for row, start, values, form in step:
                tensor.stage_write(row, start, form(values))
                model[row, start : start + len(values)] = torch.tensor(values).to(model.dtype)
        fused.apply(tensors) if len(tensors) > 1 else tensors[0].apply_write()
        assert all(same(one.gpu, model) for one, model in zip(tensors, models, strict=True))


SOME_DTYPES = st.lists(st.sampled_from(DTYPES), min_size=1, max_size=3)
STEPS = st.lists(st.lists(write(), max_size=8), min_size=1, max_size=3)


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=120)
@given(dtypes=SOME_DTYPES, steps=STEPS, in_uva=st.booleans())
def test_staged_writes_equal_plain_indexing(device, dtypes, steps, in_uva):
    check_against_indexing(device, dtypes, steps, in_uva)


@settings(max_examples=25)
@given(dtypes=SOME_DTYPES, steps=STEPS)
def test_the_kernel_equals_plain_indexing(kernel_device, dtypes, steps):
    check_against_indexing(kernel_device, dtypes, steps)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_last_of_overlapping_writes_wins_in_every_dtype(device, dtype):
    step = [(1, 0, [1] * 9, list), (1, 2, [0, 3, 4], np.array), (1, 3, [7], torch.tensor)]
    check_against_indexing(device, [dtype], [step])


def test_writes_far_larger_than_the_buffers_arrive_whole(kernel_device):
    tensor = StagedWriteTensor((3, 40_000), torch.int32, kernel_device)
    values = np.arange(39_999, dtype=np.int64)
    tensor.stage_write(2, 1, values)
    values[:] = -1
    for column in range(20):
        tensor.stage_write(0, column, [column])
    tensor.apply_write()
    assert tensor.gpu[2].tolist() == [0, *range(39_999)]
    assert tensor.gpu[0, :21].tolist() == [*range(20), 0]


def test_several_tensors_take_one_launch(gpu, kernel_device, monkeypatch):
    launches, real = [], gpu.kernel

    def counting(*arguments, **constants):
        launch = real(*arguments, **constants)
        return lambda *rest: (launches.append(1), launch(*rest))

    monkeypatch.setattr(gpu, "kernel", counting)
    tensors = [StagedWriteTensor(5, dtype, kernel_device) for dtype in (torch.int8, torch.float64)]
    for tensor in tensors:
        tensor.stage_write_elem(3, 7)
    FusedStagedWriter(kernel_device, 2).apply(tensors, None, None)
    assert [tensor.gpu.tolist() for tensor in tensors] == [[0, 0, 0, 7, 0]] * 2
    assert len(launches) == 1


@pytest.mark.parametrize("length", [4, 7000])
def test_every_write_behind_a_stalled_stream_arrives_intact(gpu, kernel_device, length):
    tensor = StagedWriteTensor((8, length), torch.int32, kernel_device)
    with stalled(gpu):
        for step in range(8):
            tensor.stage_write(step, 0, [step + 1] * length)
            tensor.apply_write()
    assert tensor.gpu.tolist() == [[step + 1] * length for step in range(8)]


@pytest.mark.parametrize("length", [3, 600])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_list_holds_the_whole_range_of_its_dtype_and_no_more(dtype, length):
    tensor, limits = StagedWriteTensor((2, length), dtype, "cpu"), torch.iinfo(dtype)
    for beyond in (limits.max + 1, limits.min - 1):
        with pytest.raises(xferkit.InputError, match=str(dtype)):
            tensor.stage_write(0, 0, [1] * (length - 1) + [beyond])
    tensor.stage_write(0, 0, [limits.max] * length)
    tensor.stage_write(1, 0, [limits.min] * length)
    tensor.apply_write()
    assert tensor.gpu.tolist() == [[limits.max] * length, [limits.min] * length]


@pytest.mark.gpu
def test_every_payload_behind_a_stalled_stream_arrives_intact():
    pool = UvaBufferPool(4, torch.int32)
    out = torch.zeros((2, 12, 4), dtype=torch.int32, device="cuda")
    torch.add(pool.copy_to_uva([0] * 4), 0, out=out[0, 0])
    with stalled(buffers.find_gpu("cuda")):
        for step in range(12):
            early = pool.copy_to_uva([step + 1] * 4)
            pool.copy_to_gpu(np.full(4, -step), out=out[1, step])
            torch.add(early, 0, out=out[0, step])
    assert out[0].tolist() == [[step + 1] * 4 for step in range(12)]
    assert out[1].tolist() == [[-step] * 4 for step in range(12)]


def test_a_stream_that_never_moves_gives_an_error_and_loses_no_write(monkeypatch):
    from tests.plugins.uva.interpreter import InterpretedGpu

    gpu = InterpretedGpu()
    monkeypatch.setattr(gpu, "kernel", lambda *_, **__: lambda *a: gpu.queued.append(lambda: a))
    monkeypatch.setattr(writes, "find_gpu", lambda _: gpu)
    monkeypatch.setattr(buffers, "TIMEOUT", 0.01)
    tensor = StagedWriteTensor((1, 10_000), torch.int32, "cpu")
    with pytest.raises(xferkit.DeadlineExceeded, match="kernel that hangs"):
        for _ in range(100):
            tensor.stage_write(0, 0, np.ones(10_000))
            tensor.apply_write()
    assert len(gpu.queued) == 2 + buffers.MAX_BACKLOG
    gpu.resume()
    tensor.apply_write()
    assert len(gpu.queued) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((4, 0, [1]), "row 4"),
        ((-1, 0, [1]), "row -1"),
        ((0, -1, [1]), "column -1"),
        ((0, 8, [1, 2]), "2 values to row 0 from column 8"),
        ((0, 0, np.zeros(10)), "10 values"),
        ((0.5, 0, [1]), "integer"),
        ((0, 0, [1 << 40]), "int32"),
        ((0, 0, ["1"]), "int32"),
        ((0, 0, np.array(["1"])), "not numbers"),
        ((0, 0, np.zeros((2, 2))), "2 dimensions"),
        ((0, 0, 5), "not iterable"),
    ],
)
def test_a_bad_write_raises_when_staged_and_the_others_are_kept(arguments, cause):
    tensor = StagedWriteTensor((ROWS, COLUMNS), torch.int32, "cpu")
    tensor.stage_write(np.int32(3), np.int64(8), [5])
    with pytest.raises(xferkit.InputError, match=cause):
        tensor.stage_write(*arguments)
    tensor.apply_write()
    assert tensor.gpu.flatten().tolist() == [0] * 35 + [5]


def test_cleared_writes_are_not_applied():
    tensor = StagedWriteTensor(2, torch.float32, "cpu")
    tensor.stage_write_elem(0, 1.5)
    tensor.clear_staged_writes()
    tensor.stage_write_elem(1, 2.5)
    tensor.apply_write()
    assert tensor.gpu.tolist() == [0, 2.5]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16])
def test_a_buffers_three_views_share_their_memory(device, dtype):
    buffer = UvaBuffer((3, 2), dtype, device=device)
    buffer.cpu[0] = 5
    assert buffer.uva(1).tolist() == [[5, 5]]
    assert buffer.uva().device.type == device
    buffer.uva()[2] = 7
    assert buffer.uva().sum() == 24
    buffer.np[0] = 0
    assert buffer.cpu.tolist() == [[0, 0], [0, 0], [7, 7]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
def test_a_pool_takes_any_form_and_grows(device, dtype):
    pool = UvaBufferPool((2, 2), dtype, device=device)
    for rows, form in enumerate([list, np.array, torch.tensor] * 3):
        values = [[row, rows] for row in range(rows)]
        copy = pool.copy_to_gpu(form(values))
        assert (copy.tolist(), copy.dtype, copy.device.type) == (values, dtype, device)
    with pytest.raises(xferkit.InputError, match=r"rows of shape \[2\]"):
        pool.copy_to_uva([1, 2, 3])


@pytest.mark.parametrize("device", DEVICES)
def test_a_backed_tensor_shows_snapshots(device):
    tensor = UvaBackedTensor(3, torch.int32, device=device)
    tensor.np[:] = [1, 2, 3]
    assert tensor.gpu.tolist() == [0, 0, 0]
    first = tensor.copy_to_uva()
    tensor.cpu[0] = 9
    assert tensor.copy_to_uva(2).tolist() == tensor.gpu.tolist() == [9, 2]
    assert first.tolist() == [1, 2, 3]
