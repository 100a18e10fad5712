import subprocess
import sys

import xferkit


def test_every_exported_name_loads():
    assert "Connector" in xferkit.__all__ and not hasattr(xferkit, "Registry")
    assert all(getattr(xferkit, name) for name in xferkit.__all__)


def test_a_storage_plugin_opens_without_torch(tmp_path):
    program = """
import sys, xferkit
xferkit.open_plugin("storage", "file", {"path": sys.argv[1]}).close()
sys.exit("torch" in sys.modules or "numpy" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=100)
