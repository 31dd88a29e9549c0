import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.models import cache, pull
from tests.cluster.models.checkpoints import make_weights, write_checkpoint
from workers.model import ModelError

KILLED_WHILE_WRITING = """
import os, signal, sys, gguf
from cluster.models import pull
gguf.GGUFWriter.write_tensor_data = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
pull(sys.argv[1])
"""


def test_the_cache_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.directory() == tmp_path / "cache/models-v1"
    monkeypatch.delenv("BATON_CACHE_DIR")
    assert cache.directory() == tmp_path / "xdg/baton/models-v1"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.directory() == tmp_path / "home/.cache/baton/models-v1"


def test_a_folder_is_converted_again_only_when_it_changes(tmp_path, capsys):
    folder = write_checkpoint(tmp_path / "tiny")
    first = pull(str(folder))
    assert pull(f"{folder}/") == first
    output = capsys.readouterr()
    assert (output.out, output.err.count("Converting")) == ("", 1)
    write_checkpoint(folder, weights=make_weights(seed=1))
    assert pull(str(folder)).read_bytes() != first.read_bytes()


def test_a_killed_conversion_is_done_again(tmp_path, cache_folder):
    folder = write_checkpoint(tmp_path / "tiny")
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, folder], capture_output=True)
    assert killed.returncode == -signal.SIGKILL
    assert list(cache_folder.rglob("*.partial"))
    assert not list(cache_folder.rglob("*.gguf"))

    assert (
        pull(str(folder)).read_bytes() == pull(str(write_checkpoint(tmp_path / "undisturbed"))).read_bytes()
    )
    assert not list(cache_folder.rglob("*.partial"))


def test_a_second_writer_waits_and_takes_the_first_one_s_file(tmp_path, monkeypatch):
    destination = tmp_path / "model.gguf"
    is_writing, is_waiting = threading.Event(), threading.Event()
    monkeypatch.setattr(cache, "print", lambda *_, **__: is_waiting.set(), raising=False)

    def write_first(partial):
        partial.write_text("first")
        is_writing.set()
        assert is_waiting.wait(30)
        assert not destination.exists()

    with ThreadPoolExecutor() as pool:
        first = pool.submit(cache.create_once, destination, write_first)
        assert is_writing.wait(30)
        cache.create_once(destination, lambda partial: partial.write_text("second"))
        first.result()
    assert destination.read_text() == "first"


def test_an_unusable_cache_folder_is_named(tmp_path, cache_folder):
    cache_folder.write_text("a file in the way")
    with pytest.raises(ModelError, match=f"Not a directory.*{cache_folder}"):
        pull(str(write_checkpoint(tmp_path / "tiny")))
