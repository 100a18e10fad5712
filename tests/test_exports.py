import subprocess
import sys

import xferkit
from xferkit import _public


def test_type_checkers_see_the_names_that_programs_get():
    assert [name for name in dir(_public) if not name.startswith("_")] == xferkit.__all__
    assert all(getattr(xferkit, name) is getattr(_public, name) for name in xferkit.__all__)


def test_a_storage_plugin_opens_without_torch(tmp_path):
    program = """
import sys, xferkit
xferkit.open_plugin("storage", "file", {"path": sys.argv[1]}).close()
sys.exit("torch" in sys.modules or "numpy" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=100)
