"""Renders the chart, and works out what KubeRay v1.7 and a kubelet would run from it.

Neither runs here. What this says about them was read in KubeRay's source and Kubernetes' documentation.
"""

import base64
import copy
import json
import math
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "helm" / "baton"
ROLES = ("head", "prefill", "decode")
RAY_TOKEN = "the-token-that-kuberay-would-make"

Secrets = Mapping[str, Mapping[str, str]]


class RenderError(Exception):
    pass


def tool(name: str) -> str:
    return shutil.which(name) or pytest.skip(
        f"{name} is not on PATH. scripts/kubernetes-tools.sh installs it from conda-forge."
    )


def render(values: dict | None = None, release: str = "baton") -> list[dict]:
    done = subprocess.run(
        [tool("helm"), "template", release, CHART, "--values", "-"],
        input=json.dumps(values or {}),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RenderError(done.stderr)
    return [document for document in yaml.safe_load_all(done.stdout) if document]


def of_kind(objects: list[dict], kind: str) -> list[dict]:
    return [document for document in objects if document["kind"] == kind]


def the(objects: list[dict], kind: str) -> dict:
    (found,) = of_kind(objects, kind)
    return found


def groups(objects: list[dict]) -> dict[str, dict]:
    spec = the(objects, "RayCluster")["spec"]
    return {
        "head": spec["headGroupSpec"],
        **{group["groupName"]: group for group in spec["workerGroupSpecs"]},
    }


def pod_template(objects: list[dict], role: str) -> dict:
    """With what KubeRay adds to the head for its autoscaler."""
    cluster, template = the(objects, "RayCluster"), copy.deepcopy(groups(objects)[role]["template"])
    if role != "head" or not cluster["spec"].get("enableInTreeAutoscaling"):
        return template
    name, options, spec = cluster["metadata"]["name"], cluster["spec"]["autoscalerOptions"], template["spec"]
    given = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": RAY_TOKEN,
        "KUBERAY_GEN_AUTOSCALER_START_CMD": (
            f"ray kuberay-autoscaler --cluster-name {name} --cluster-namespace default"
        ),
    }
    sidecar = {
        key: copy.deepcopy(value)
        for key, value in options.items()
        if key not in ("version", "idleTimeoutSeconds")
    }
    sidecar["name"] = "autoscaler"
    sidecar["env"][:0] = [{"name": variable, "value": value} for variable, value in given.items()]
    spec["containers"].append(sidecar)
    for container in (spec["containers"][0], sidecar):
        if all(mount["mountPath"] != "/tmp/ray" for mount in container["volumeMounts"]):
            container["volumeMounts"].append({"name": "ray-logs", "mountPath": "/tmp/ray"})
    if all(volume["name"] != "ray-logs" for volume in spec["volumes"]):
        spec["volumes"].append({"name": "ray-logs", "emptyDir": {}})
    return template


@dataclass(frozen=True)
class Mount:
    volume: str
    path: str
    files: dict[str, str]
    """A ConfigMap's contents. Other volumes start empty."""


@dataclass(frozen=True)
class Container:
    argv: list[str]
    env: dict[str, str]
    """Without what the image sets, such as PATH."""
    pre_stop: list[str] | None
    readiness: list[str] | None
    """The readiness probe, if it is a command."""
    mounts: list[Mount]

    def under(self, folder: Path, seen_at: Path | None = None) -> "Container":
        """Makes each volume as `folder/VOLUME`, and points paths there. Give a pod's containers one folder.

        Doing so again with a newer rendering replaces the ConfigMap's files, as a kubelet would.
        `seen_at` is where the container finds `folder`.
        """
        for mount in self.mounts:
            (folder / mount.volume).mkdir(parents=True, exist_ok=True)
            for name, text in mount.files.items():
                (folder / name).write_text(text)
                (folder / name).replace(folder / mount.volume / name)

        def move(text: str) -> str:
            for mount in self.mounts:
                if Path(text).is_relative_to(mount.path):
                    return str((seen_at or folder) / mount.volume / Path(text).relative_to(mount.path))
            return text

        return Container(
            argv=[*map(move, self.argv)],
            env={name: move(value) for name, value in self.env.items()},
            pre_stop=self.pre_stop and [*map(move, self.pre_stop)],
            readiness=self.readiness and [*map(move, self.readiness)],
            mounts=[replace(mount, path=move(mount.path)) for mount in self.mounts],
        )


def containers(
    objects: list[dict], role: str, *, ip: str, head: str, secrets: Secrets | None = None
) -> dict[str, Container]:
    """The containers of a pod at `ip`, by name. `head` stands for the DNS name of the head's Service.

    `secrets` adds to those that the chart and KubeRay make.
    """
    group = groups(objects)[role]
    template = pod_template(objects, role)
    if any(spec["name"] == "autoscaler" for spec in template["spec"]["containers"]):
        group = group | {"rayStartParams": group["rayStartParams"] | {"no-monitor": "true"}}
    assert template["metadata"]["annotations"]["ray.io/overwrite-container-cmd"] == "true"
    known = {**made_secrets(objects), **(secrets or {})}
    config_maps = {found["metadata"]["name"]: found["data"] for found in of_kind(objects, "ConfigMap")}
    files = {
        volume["name"]: config_maps[volume["configMap"]["name"]] if "configMap" in volume else {}
        for volume in template["spec"]["volumes"]
    }
    built = {}
    for index, spec in enumerate(template["spec"]["containers"]):
        env = {entry["name"]: _resolve(entry, ip, known) for entry in spec["env"]}
        if index == 0:
            env = _kuberay_env(group, role, head) | env
        built[spec["name"]] = Container(
            argv=[_expand(word, env) for word in spec["command"] + spec.get("args", [])],
            env=env,
            pre_stop=spec.get("lifecycle", {}).get("preStop", {}).get("exec", {}).get("command"),
            readiness=spec.get("readinessProbe", {}).get("exec", {}).get("command"),
            mounts=[Mount(m["name"], m["mountPath"], files[m["name"]]) for m in spec["volumeMounts"]],
        )
    return built


def made_secrets(objects: list[dict]) -> Secrets:
    """The chart's Secret, whose keys are new in each rendering, and KubeRay's."""
    made = {the(objects, "RayCluster")["metadata"]["name"]: {"auth_token": RAY_TOKEN}}
    for secret in of_kind(objects, "Secret"):
        made[secret["metadata"]["name"]] = {
            key: base64.b64decode(value).decode() for key, value in secret["data"].items()
        }
    return made


def _resolve(entry: dict, ip: str, secrets: Secrets) -> str:
    match entry:
        case {"value": value}:
            return value
        case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
            return secrets[name][key]
        case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
            return ip
    raise NotImplementedError(entry)


def _expand(word: str, env: Mapping[str, str]) -> str:
    return re.sub(r"\$\((\w+)\)", lambda reference: env.get(reference[1], reference[0]), word)


def _kuberay_env(group: dict, role: str, head: str) -> dict[str, str]:
    env = {
        "KUBERAY_GEN_RAY_START_CMD": _ray_start(group, role, head),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": RAY_TOKEN,
        "RAY_PORT": "6379",
    }
    if role == "head":
        return env | {"RAY_ADDRESS": "127.0.0.1:6379"}
    return env | {"RAY_ADDRESS": f"{head}:6379", "FQ_RAY_IP": head}


def _ray_start(group: dict, role: str, head: str) -> str:
    limits = group["template"]["spec"]["containers"][0]["resources"].get("limits", {})
    params = {"block": "true", "dashboard-agent-listen-port": "52365", "metrics-export-port": "8080"}
    params |= {"dashboard-host": "0.0.0.0"} if role == "head" else {"address": f"{head}:6379"}
    for resource, flag in {"cpu": "num-cpus", "memory": "memory", "nvidia.com/gpu": "num-gpus"}.items():
        if resource in limits:
            params[flag] = str(_whole(limits[resource]))
    if custom := group.get("resources"):
        amounts = {name: _whole(amount) for name, amount in custom.items()}
        params["resources"] = f"'{json.dumps(amounts, separators=(',', ':'))}'"
    params |= group["rayStartParams"]

    words = ["ray start --head" if role == "head" else "ray start"]
    for name, value in sorted(params.items()):
        if value not in ("true", "false") or name in (
            "include-dashboard",
            "include-log-monitor",
            "log-color",
        ):
            words.append(f"--{name}={value}")
        elif value == "true":
            words.append(f"--{name}")
    return "  ".join(words)


def _whole(quantity: str | float) -> int:
    number, unit = re.fullmatch(r"([\d.]+)(\D*)", str(quantity)).groups()
    return math.ceil(float(number) * {"": 1, "m": 0.001, "Mi": 2**20, "Gi": 2**30}[unit])
