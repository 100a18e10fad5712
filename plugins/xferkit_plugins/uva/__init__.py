"""Stages CUDA tensors and pages with Triton kernels and DMA, and checks and packs them on the GPU.

Also a toolkit for the small writes that an engine makes on every step.
"""

import attrs

import xferkit
from xferkit import Size, option
from xferkit_plugins.uva import cuda
from xferkit_plugins.uva.buffers import UvaBackedTensor, UvaBuffer, UvaBufferPool
from xferkit_plugins.uva.staging import UvaStaging
from xferkit_plugins.uva.writes import FusedStagedWriter, StagedWriteTensor

__all__ = [
    "FusedStagedWriter",
    "StagedWriteTensor",
    "UvaBackedTensor",
    "UvaBuffer",
    "UvaBufferPool",
]

CONTRACT = 2
TRAITS = xferkit.Traits(capabilities=(xferkit.Packing, xferkit.Queueing, xferkit.Reporting))


@attrs.frozen(kw_only=True)
class Options:
    streams: int = option(
        4, help="How many batches are in flight at once to a GPU. From it, two at most are."
    )
    buffer_size: Size = option(
        64 << 20, help="The most that a batch holds. Each one in flight takes this much GPU memory."
    )

    def __attrs_post_init__(self) -> None:
        if not 1 <= self.streams <= 16:
            raise xferkit.ConfigError(f"uva.streams must be from 1 to 16, not {self.streams}.")


def check() -> None:
    cuda.check()


@xferkit.hookimpl
def xferkit_staging(options: Options) -> xferkit.Staging:
    return UvaStaging(cuda.gpu, options.streams, options.buffer_size)
