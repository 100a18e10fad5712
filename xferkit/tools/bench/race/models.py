"""The models that are raced: the shapes of well-known ones, with random weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

_HEAD_SIZE, _VOCABULARY = 128, 16032


@attrs.frozen
class Shape:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int

    @property
    def token_bytes(self) -> int:
        return self.layers * self.kv_heads * 2 * _HEAD_SIZE * 2

    @property
    def weight_bytes(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * _HEAD_SIZE
        return 2 * self.hidden * (self.layers * (attention + 3 * self.inner) + 2 * _VOCABULARY)

    def write(self, folder: Path, changes: Mapping[str, Any] | None = None) -> Path:
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": _HEAD_SIZE,
            "vocab_size": _VOCABULARY,
            "max_position_embeddings": 65536,
            "torch_dtype": "bfloat16",
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
        }
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps({**config, **(changes or {})}))
        return folder


SHAPES = {
    "8b": Shape(layers=32, hidden=4096, inner=14336, heads=32, kv_heads=8),
    # What one rank of a 70B model holds at TP 8.
    "70b-rank": Shape(layers=80, hidden=8192, inner=3584, heads=8, kv_heads=1),
    "1b": Shape(layers=16, hidden=2048, inner=8192, heads=16, kv_heads=4),
}
