"""The vLLM adapter's real exporter without a server, and what Prometheus makes of its series."""

import functools
import json
import runpy
import subprocess
import sys
import types
from collections import defaultdict
from pathlib import Path

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
RULES = ROOT / "docs/alerts.yml"


@functools.cache
def adapter():
    """The names in the adapter's metrics module, with stand-ins for vLLM's two base classes."""

    class PromMetrics:
        def __init__(self, vllm_config, metric_types, labelnames, per_engine_labelvalues):
            pass

    bases = types.SimpleNamespace(KVConnectorPromMetrics=PromMetrics, KVConnectorStats=object)
    name = "vllm.distributed.kv_transfer.kv_connector.v1.metrics"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, name, bases)
        return types.SimpleNamespace(**runpy.run_path(str(ROOT / "xferkit/vllm/metrics.py")))


class Endpoint:
    """What the /metrics of an instance with this config has."""

    def __init__(self, config, *sources):
        self.registry = registry = prometheus_client.CollectorRegistry()
        kinds = (prometheus_client.Counter, prometheus_client.Gauge, prometheus_client.Histogram)
        makers = {kind: functools.partial(kind, registry=registry) for kind in kinds}
        transfer = types.SimpleNamespace(kv_connector_extra_config=config)
        labels, values = ["model_name", "engine"], ["model", "0"]
        vllm_config = types.SimpleNamespace(kv_transfer_config=transfer)
        self.exporter = adapter().KVPrometheus(vllm_config, makers, labels, {0: values})
        self.deltas = adapter().Deltas("0", *sources)
        prompts = prometheus_client.Counter("vllm:prompt_tokens", "", labels, registry=registry)
        self._prompts = prompts.labels(*values)

    def step(self, data=None):
        """As a step of the engine that has a prompt."""
        self._prompts.inc()
        self.deltas.mark()
        self.exporter.observe(data or self.deltas.take())

    def text(self):
        return prometheus_client.generate_latest(self.registry).decode()

    def value(self, name, plugin="all", **labels):
        labels |= {"model_name": "model", "engine": "0", "cache": "kv", "plugin": plugin}
        return self.registry.get_sample_value(f"xferkit_{name}", labels)


def check_alerts(scrapes, expected, folder):
    """Has Prometheus run the rules over one scrape a minute. Just the `expected` alerts fire."""
    series = defaultdict(lambda: ["_"] * len(scrapes))
    for minute, text in enumerate(scrapes):
        for family in text_string_to_metric_families(text):
            for name, labels, value, *_ in family.samples:
                labels = labels | {"job": "vllm", "instance": "one"}
                pairs = ",".join(f"{label}={json.dumps(own)}" for label, own in labels.items())
                series[f"{name}{{{pairs}}}"][minute] = f"{value:f}"
    ever_fired = {
        "expr": 'group by (alertname) (max_over_time(ALERTS{alertstate="firing"}[1h]))',
        "eval_time": f"{len(scrapes) - 1}m",
        "exp_samples": [{"labels": f'{{alertname="Xferkit{n}"}}', "value": 1} for n in expected],
    }
    given = [{"series": name, "values": " ".join(values)} for name, values in series.items()]
    test = {"interval": "1m", "input_series": given, "promql_expr_test": [ever_fired]}
    path = folder / "replay.json"
    path.write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    done = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
