import contextlib

import torch

_ABOUT_A_SECOND = 2_000_000_000


@contextlib.contextmanager
def stalled(gpu=None):
    """Keeps the current stream busy with a slow kernel, which must outlast the block."""
    if gpu is not None and gpu.device.type == "cpu":
        gpu.stalled = True
        yield
        assert gpu.queued, "nothing was queued behind the stall"
        gpu.resume()
        return
    torch.cuda._sleep(_ABOUT_A_SECOND)
    end = torch.cuda.current_stream().record_event()
    yield
    assert not end.query(), "the caller waited for the stream"
