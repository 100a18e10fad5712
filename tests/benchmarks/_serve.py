"""vLLM's command line, as a module that each of its spawned processes imports again."""

import importlib

import torch

# vLLM's MooncakeConnector asks for the current GPU, even where there is none.
if torch.version.cuda is None or not torch.cuda.device_count():
    for name in ("current_device_index", "set_device_index"):
        setattr(torch.accelerator, name, lambda *_: 0)

if __name__ == "__main__":
    importlib.import_module("vllm.entrypoints.cli.main").main()
