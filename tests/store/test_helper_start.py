"""Starting and replacing helpers, whatever has become of the working directory or descriptors."""

import contextlib
import os
import resource
import shutil

import psutil
import pytest

import xferkit
from tests.store.tiers import holds, tier
from tests.support import eventually, pattern
from xferkit.store.helper.owner import Launcher

VALUES = {"a": pattern([7])}
NEEDS_A_FILE = """
@attrs.frozen(kw_only=True)
class Options(Options):
    token_file: Path = xferkit.option(help="It is read as the tier opens.")
@xferkit.hookimpl
def xferkit_storage(options):
    options.token_file.read_text()
    return Storage(options)
"""


@pytest.fixture
def release(tmp_path, monkeypatch):
    (folder := tmp_path / "release").mkdir()
    monkeypatch.chdir(folder)
    return folder


def change(folder, fate):
    if fate == "left":
        os.chdir(folder.parent)
    elif fate == "renamed":
        folder.rename(folder.with_name("old"))
    else:
        shutil.rmtree(folder)
        if fate == "made anew":
            folder.mkdir()


def replace_helper(connector, name):
    (helper := psutil.Process(tier(connector, name)["helper_pid"])).kill()
    eventually(lambda: not psutil.pid_exists(helper.pid))


@pytest.mark.parametrize("fate", ["left", "renamed", "removed"])
def test_a_new_helper_finds_the_same_store(connect, release, fate):
    connector = connect("file", file={"path": "../kv"}, pool_size="8MiB")
    change(release, fate)
    assert connector.save(VALUES).result() == {"a": True}
    replace_helper(connector, "file")
    eventually(lambda: holds(connector, VALUES))
    assert tier(connector, "file")["path"] == str(release.parent / "kv")


@pytest.mark.parametrize("fate", ["renamed", "made anew"])
def test_a_new_helper_finds_a_file_by_its_relative_path(connect, make_plugin, release, fate):
    make_plugin("keyed", NEEDS_A_FILE)
    (release / "token").write_text("x")
    connector = connect("keyed", keyed={"path": "../kv", "token_file": "token"}, pool_size="8MiB")
    connector.save(VALUES).result()
    change(release, fate)
    if fate == "made anew":
        (release / "token").write_text("x")
    replace_helper(connector, "keyed")
    eventually(lambda: holds(connector, VALUES))


def test_a_tier_on_threads_that_opens_late_keeps_its_relative_path(connect, release):
    (release / "kv").touch()
    tiers = [{"plugin": "file", "optional": True, "options": {"path": "kv"}}]
    connector = connect(tiers, helpers=False, pool_size="8MiB")
    change(release, "left")
    (release / "kv").unlink()
    eventually(lambda: connector.save(VALUES).result()["a"])
    assert tier(connector, "file")["path"] == str(release / "kv")


def test_a_connector_starts_in_a_removed_directory_unless_a_path_is_relative(
    connect, release, root, monkeypatch
):
    monkeypatch.syspath_prepend("")
    monkeypatch.setenv("PYTHONPATH", "relative", prepend=os.pathsep)
    change(release, "removed")
    assert connect("file", file={"path": root}, pool_size="8MiB").save(VALUES).result()["a"]
    with pytest.raises(xferkit.ConfigError, match=r"file\.path is a relative path, but the work"):
        connect("file", file={"path": "kv"})


@contextlib.contextmanager
def descriptors_left(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    taken = []
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 64, limits[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(taken.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for fd in taken:
            os.close(fd)


@pytest.mark.parametrize("left", range(0, 9, 2))
def test_a_lack_of_descriptors_at_any_step_of_a_start_is_named(root, monkeypatch, left):
    launch, lost = Launcher.launch, []

    def launch_with_few(launcher):
        before = psutil.Process().num_fds()
        try:
            with descriptors_left(left):
                return launch(launcher)
        finally:
            lost.append(psutil.Process().num_fds() - before)

    monkeypatch.setattr(Launcher, "launch", launch_with_few)
    with pytest.raises(xferkit.Unavailable, match=r"out of file descriptors \(its limit is \d+\)"):
        xferkit.Connector(file={"path": root}, pool_size="8MiB")
    assert lost[0] <= 0


def test_a_helper_that_cannot_be_replaced_for_lack_of_descriptors_says_so(connect, root, caplog):
    connector = connect("file", file={"path": root}, pool_size="8MiB")
    connector.save(VALUES).result()
    replace_helper(connector, "file")
    with descriptors_left(0):
        assert connector.load(["a"]).result() == {}
    assert "out of file descriptors" in caplog.text and "ulimit -n" in caplog.text
    eventually(lambda: holds(connector, VALUES))


@pytest.mark.parametrize("helpers", [False, True])
def test_a_plugin_that_blames_something_else_is_corrected(connect, make_plugin, helpers):
    source = """
    @xferkit.hookimpl
    def xferkit_storage(options):
        try:
            raise OSError(24, "Too many open files")
        except OSError:
            raise xferkit.Unavailable("cannot write", "Fix the permissions.") from None
    """
    make_plugin("wrong", source)
    with pytest.raises(xferkit.Unavailable, match=r"out of file descriptors.*ulimit -n"):
        connect("wrong", helpers=helpers, pool_size="8MiB")


def test_a_helper_takes_all_the_descriptors_that_it_may(connect, root):
    with descriptors_left(60):
        connector = connect("file", file={"path": root}, pool_size="8MiB")
    helper = psutil.Process(tier(connector, "file")["helper_pid"])
    soft, hard = helper.rlimit(psutil.RLIMIT_NOFILE)
    assert soft == hard


def test_a_connector_opens_or_names_the_lack_however_few_descriptors_are_left(root):
    for left in range(40):
        try:
            with descriptors_left(left):
                connector = xferkit.Connector(file={"path": root}, pool_size="8MiB")
        except xferkit.Unavailable as error:
            assert "out of file descriptors" in str(error), left
        else:
            connector.close()
            break
    assert 0 < left < 39
