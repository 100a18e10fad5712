"""The configs that the manual shows are loaded, with what their surroundings would give them."""

import argparse
import json
import re
from pathlib import Path

import pytest
import yaml

import xferkit
from xferkit.tools.cli import proxy
from xferkit.tools.doctor import targets

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page):
    return re.findall(r"^```yaml\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


MANIFESTS = [one for block in blocks("kubernetes.md") for one in yaml.safe_load_all(block)]
# The page shows the prefill pods, and says how to change a copy of them for decode.
(_PREFILL,) = [json.dumps(one) for one in MANIFESTS if one["metadata"]["name"] == "prefill"]
MANIFESTS.append(
    json.loads(_PREFILL.replace("prefill", "decode").replace("kv_producer", "kv_consumer"))
)
PODS = {
    one["metadata"]["name"]: one["spec"]["template"]["spec"]
    for one in MANIFESTS
    if one["kind"] in ("Deployment", "StatefulSet")
}


def enter_pod(name, root, monkeypatch):
    """Makes the pod's mounts under `root`, and gives a function that moves a text's paths there."""
    pod, fields = PODS[name], {"status.podIP": "10.1.2.3", "metadata.name": f"{name}-1"}
    (container,) = pod["containers"]
    for variable in container.get("env", ()):
        value = variable.get("value") or fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        monkeypatch.setenv(variable["name"], value)
    maps = {one["metadata"]["name"]: one["data"] for one in MANIFESTS if one["kind"] == "ConfigMap"}
    volumes = {one["name"]: one for one in pod["volumes"]}
    mounts = {one["mountPath"]: volumes[one["name"]] for one in container["volumeMounts"]}

    def moved(text):
        return re.sub("|".join(mounts), lambda found: f"{root}{found[0]}", text)

    for path, volume in mounts.items():
        files = maps[volume["configMap"]["name"]] if "configMap" in volume else {}
        files = {"secret": "hunter2"} if "secret" in volume else files
        Path(moved(path)).mkdir(parents=True)
        for file, text in files.items():
            Path(moved(path), file).write_text(moved(text))
    return moved


@pytest.mark.parametrize("name", ["llm", "prefill", "decode"])
def test_a_pod_finds_its_config_its_variables_and_its_secret(name, tmp_path, monkeypatch):
    moved = enter_pod(name, tmp_path, monkeypatch)
    flag, transfer_config = PODS[name]["containers"][0]["args"]
    (target,) = targets.read(moved(transfer_config))
    config = xferkit.Config(**target.values)
    config.validate()
    settings = config.settings
    targets.check_role(target, settings)
    assert flag == "--kv-transfer-config" and json.loads(transfer_config)
    if name == "llm":
        assert settings.tiers == ("memory", "s3") and settings.tier("s3").optional
    else:
        assert (settings.listen, settings.secret) == ("0.0.0.0:7400", "hunter2")
        assert settings.advertise is None and settings.peer_list.allows("10.244.1.2:7400")


def test_the_proxy_is_given_every_pod_of_the_pair():
    (container,) = PODS["proxy"]["containers"]
    proxy.configure(parser := argparse.ArgumentParser())
    args = parser.parse_args([*container["command"][2:], *container["args"]])
    for one in (one for one in MANIFESTS if one["kind"] == "StatefulSet"):
        role, spec = one["metadata"]["name"], one["spec"]
        urls = [f"http://{role}-{n}.{spec['serviceName']}:8000" for n in range(spec["replicas"])]
        assert getattr(args, role) == urls


CONFIG_PAGES = ["config", "tiers", "memory", "s3", "redis", "hf3fs", "mooncake-store", "migration"]


@pytest.mark.parametrize("page", [f"{name}.md" for name in CONFIG_PAGES])
def test_the_yaml_configs_of_a_page_are_valid(page, tmp_path, monkeypatch):
    assert blocks(page)
    for text in blocks(page):
        for variable in re.findall(r"\$\{(\w+)\}", text):
            monkeypatch.setenv(variable, "1GiB")
        (tmp_path / "config").write_text(text)
        xferkit.Config(config=tmp_path / "config").validate()
