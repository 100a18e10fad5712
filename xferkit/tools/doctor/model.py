"""Asks the vLLM adapter about a model, in another process: vLLM is slow to import, and loud."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xferkit.errors import ConfigError, Unavailable
from xferkit.tools.doctor.findings import Finding

# It may have to hash a terabyte of weights.
PATIENCE = 3600.0


def served(arguments: Sequence[str], values: Mapping[str, Any]) -> Iterator[Finding]:
    if not importlib.util.find_spec("vllm"):
        raise Unavailable("vLLM is not installed", "Run the doctor where the server will run.")
    with tempfile.NamedTemporaryFile("r") as answer_file:
        child = subprocess.run(
            [sys.executable, "-m", "xferkit.vllm.check", answer_file.name],
            input=json.dumps({"arguments": arguments, "values": values}, default=str),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        if not (text := answer_file.read()):
            last = child.stderr.strip().rpartition("\n")[2]
            raise Unavailable(f"vLLM failed: {last}", "Check that `vllm serve` starts here.")
    if refusal := (answer := json.loads(text)).get("refused"):
        raise ConfigError(refusal)
    yield Finding("", "ok", answer["served"])
