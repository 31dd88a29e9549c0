"""A real Kubernetes API server on loopback. It has no controllers and no nodes, so nothing ever runs."""

import json
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.kubernetes.chart import tool

START_TIMEOUT_S = 90


@dataclass(frozen=True)
class ApiServer:
    folder: Path

    def run(self, program: str, *arguments: object, stdin: str = "", check: bool = True):
        """Runs kubectl or helm without the user's environment, so that they reach no other cluster."""
        done = subprocess.run(
            [tool(program), *map(str, arguments)],
            env={"HOME": str(self.folder), "KUBECONFIG": str(self.folder / "kubeconfig")},
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert not (check and done.returncode), done.stderr
        return done

    def wait_for(self, path: str) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.run("kubectl", "get", f"--raw={path}", check=False).returncode:
            assert time.monotonic() < deadline, (self.folder / "log").read_text()[-4000:]
            time.sleep(0.3)

    def create(self, objects: list[dict], *flags: str, check: bool = True):
        stdin = yaml.safe_dump_all(objects)
        return self.run("kubectl", "create", "--validate=strict", "-f", "-", *flags, stdin=stdin, check=check)


@contextmanager
def api_server(folder: Path) -> Iterator[ApiServer]:
    client_port, peer_port, port = _free_ports(3)
    store, peer = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
    token = secrets.token_hex(16)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    signing_key = folder / "signing.key"
    subprocess.run(["openssl", "genrsa", "-out", signing_key, "2048"], check=True, capture_output=True)
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/apiserver.crt"}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    commands = [
        [
            tool("etcd"),
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        ],
        [
            tool("kube-apiserver"),
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens",
            f"--service-account-key-file={signing_key}",
            f"--service-account-signing-key-file={signing_key}",
            "--service-account-issuer=test",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--endpoint-reconciler-type=none",
            # It would wait for a controller to give each namespace an account.
            "--disable-admission-plugins=ServiceAccount",
        ],
    ]
    server = ApiServer(folder)
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in commands:
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env={}))
            stack.callback(process.kill)
        server.wait_for("/readyz")
        yield server


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]
