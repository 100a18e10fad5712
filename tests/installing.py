"""Makes plugins visible to xferkit as an installer would, in a folder of the test's own."""

import os
import shutil
import subprocess
import sys
import tomllib


def advertise(folder, distribution, plugins):
    info = folder / f"{distribution.replace('-', '_')}-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 0\n")
    lines = [f"{name} = {target}\n" for name, target in plugins.items()]
    (info / "entry_points.txt").write_text("".join(["[xferkit]\n", *lines]))


def put_on_path(monkeypatch, folder):
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def install_project(monkeypatch, project, site):
    """Like an editable install of the package in `project`, with no need of an index."""
    metadata = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    advertise(site, metadata["name"], metadata["entry-points"]["xferkit"])
    put_on_path(monkeypatch, project)
    put_on_path(monkeypatch, site)


def install_source(monkeypatch, site, name, source):
    """A plugin of one module, with this text."""
    advertise(site, f"xferkit-{name}", {name: f"made_{name}"})
    (site / f"made_{name}.py").write_text(source)
    put_on_path(monkeypatch, site)


def pip_install(monkeypatch, project, site):
    """Builds the package for real, from a copy, with the setuptools that is here."""
    copy = shutil.copytree(project, site.with_name("source"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", site, copy]
    subprocess.run(command, check=True)
    put_on_path(monkeypatch, site)
