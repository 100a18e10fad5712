import os

import pytest
import torch

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


# One process cannot both interpret and compile, so a machine with a GPU runs only the real thing.
_KINDS = [pytest.param("cuda", marks=pytest.mark.gpu)]
_KINDS += [] if torch.cuda.is_available() else ["interpreter"]


@pytest.fixture(params=_KINDS)
def gpu(request):
    """A real GPU, or the stand-in that runs the same kernels on host memory."""
    if request.param == "cuda":
        from xferkit_plugins.uva import cuda

        return cuda.gpu()
    from tests.plugins.uva.interpreter import InterpretedGpu

    return InterpretedGpu()
