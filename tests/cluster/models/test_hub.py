import shutil
import socket
import threading

import pytest
from huggingface_hub import close_session, constants

from cluster.models import pull
from tests.cluster.models.checkpoints import write_checkpoint
from tests.cluster.models.mock_hub import MockHub
from workers.model import ModelError

GGUF_FILES = [
    "README.md",
    "mmproj-m-F16.gguf",
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-Q4_K.gguf",
    "m.q4_k_m.gguf",
    "m-IQ4_XS.gguf",
    "m-UD-IQ4_XS.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
]


@pytest.fixture
def loopback_only(monkeypatch):
    """Fail before connecting, should a release of the hub client get around the redirection below."""
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"The hub client tried to reach {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def hub(tmp_path, monkeypatch, loopback_only):
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        server.files = {name: name.encode() for name in GGUF_FILES}
        yield server
        server.shutdown()


def switch_off(hub):
    hub.shutdown()
    hub.server_close()


def publish(hub, folder):
    hub.files = {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("suffix", "files"),
    [
        ("", ["m.q4_k_m.gguf"]),
        (":Q4_K_M", ["m.q4_k_m.gguf"]),
        (":q4_k", ["m-Q4_K.gguf"]),
        (":F16", ["m-F16.gguf"]),
        (":UD-IQ4_XS", ["m-UD-IQ4_XS.gguf"]),
        (":m-IQ4_XS.gguf", ["m-IQ4_XS.gguf"]),
        (":Q8_0", GGUF_FILES[-2:]),
    ],
)
def test_only_the_chosen_model_is_fetched_and_then_needs_no_hub(hub, suffix, files):
    path = pull(f"owner/repo{suffix}")
    assert hub.downloads == files
    assert path.read_text() == files[0]
    assert [file.read_text() for file in sorted(path.parent.iterdir())] == files
    switch_off(hub)
    assert pull(f"owner/repo{suffix}") == path


def test_the_default_choice_is_found_under_its_own_name_without_the_hub(hub):
    path = pull("owner/repo")
    switch_off(hub)
    assert pull("owner/repo:Q4_K_M") == path
    with pytest.raises(ModelError, match="not in Baton's cache"):
        pull("owner/repo:Q4_K")


def test_a_part_deleted_from_the_hub_s_cache_is_restored(hub):
    second = pull("owner/repo:Q8_0").with_name("m-Q8_0-00002-of-00002.gguf")
    second.resolve().unlink()
    pull("owner/repo:Q8_0")
    assert second.read_text() == GGUF_FILES[-1]


def test_a_checkpoint_is_converted_and_its_cache_can_move(hub, tmp_path, cache_folder, monkeypatch):
    folder = write_checkpoint(tmp_path / "tiny", shards=2)
    (folder / "consolidated.safetensors").write_text("the same weights in another layout")
    publish(hub, folder)
    converted = pull("owner/repo").read_bytes()
    assert "consolidated.safetensors" not in hub.downloads
    assert converted == pull(str(folder)).read_bytes()

    switch_off(hub)
    shutil.rmtree(tmp_path / "hub")
    monkeypatch.setenv("BATON_CACHE_DIR", str(cache_folder.rename(tmp_path / "moved")))
    assert pull("owner/repo").read_bytes() == converted


@pytest.mark.parametrize(
    "changes", [{"config": {"architectures": ["Other"]}}, {"tokenizer": {"normalizer": {"type": "NFC"}}}]
)
def test_a_checkpoint_is_refused_before_its_weights_are_fetched(hub, tmp_path, changes):
    publish(hub, write_checkpoint(tmp_path / "tiny", **changes))
    with pytest.raises(ModelError, match="Cannot convert"):
        pull("owner/repo")
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("spec", "files", "message"),
    [
        ("owner/rpeo", GGUF_FILES, "neither a file or folder here nor a repository"),
        ("owner/repo:Q2_K", GGUF_FILES, "No GGUF file has the quantization Q2_K.*m-BF16.gguf"),
        ("owner/repo:IQ4_XS", GGUF_FILES, "Several.*: m-IQ4_XS.gguf, m-UD-IQ4_XS.gguf$"),
        ("owner/repo", ["a.gguf", "b.gguf"], "Several.*owner/repo:FILE: a.gguf, b.gguf"),
        ("owner/repo", GGUF_FILES[-2:-1], "lacks the file .*00002-of-00002"),
        ("owner/repo", ["config.json", "pytorch_model.bin"], "no GGUF file and no model.safetensors"),
        ("owner/repo:Q4_K_M", ["config.json", "model.safetensors"], "always converted to Q8_0"),
    ],
)
def test_a_repository_that_does_not_fit_is_explained(hub, spec, files, message):
    hub.files = {name: name.encode() for name in files}
    with pytest.raises(ModelError, match=message):
        pull(spec)


@pytest.mark.parametrize(
    ("refusal", "message"), [((401, "GatedRepo"), "is gated.*HF_TOKEN"), ((403, ""), "HTTP 403.*HF_TOKEN")]
)
def test_a_refused_download_is_explained(hub, refusal, message):
    hub.refusal = refusal
    with pytest.raises(ModelError, match=message):
        pull("owner/repo")


def test_an_unreachable_hub_is_explained(hub):
    switch_off(hub)
    with pytest.raises(ModelError, match=r"not in Baton's cache.*Check the network"):
        pull("owner/repo")


def test_a_proxy_that_cannot_be_used_is_explained(hub, monkeypatch):
    monkeypatch.setenv("all_proxy", f"gopher://127.0.0.1:{hub.server_port}")
    close_session()
    with pytest.raises(ModelError, match="Check HF_ENDPOINT and the proxy"):
        pull("owner/repo")


def test_offline_mode_is_explained(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        pull("owner/repo")
