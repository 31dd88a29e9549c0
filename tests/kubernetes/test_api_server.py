"""The chart against a real API server that has KubeRay's schema."""

import json
import os
from pathlib import Path

import pytest

from tests.kubernetes.api_server import api_server
from tests.kubernetes.chart import CHART, ROLES, groups, render, the

DRY_RUN = ("--namespace=restricted", "--dry-run=server")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not (crds := os.environ.get("BATON_KUBERAY_CRDS")):
        pytest.skip(
            "Set BATON_KUBERAY_CRDS to ray-operator/config/crd/bases in a copy of ray-project/kuberay v1.7.0."
        )
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        for crd in (
            Path(crds, "ray.io_rayclusters.yaml"),
            Path(__file__).with_name("servicemonitor-crd.yaml"),
            Path(__file__).with_name("prometheusrule-crd.yaml"),
        ):
            server.run("kubectl", "create", "-f", crd)
        server.wait_for("/apis/ray.io/v1/rayclusters")
        server.wait_for("/apis/monitoring.coreos.com/v1/servicemonitors")
        server.wait_for("/apis/monitoring.coreos.com/v1/prometheusrules")
        level = {"pod-security.kubernetes.io/enforce": "restricted"}
        server.create(
            [
                {
                    "apiVersion": "v1",
                    "kind": "Namespace",
                    "metadata": {"name": "restricted", "labels": level},
                },
                named("scheduling.k8s.io/v1", "PriorityClass", "serving") | {"value": 1000},
                named("node.k8s.io/v1", "RuntimeClass", "nvidia") | {"handler": "nvidia"},
            ]
        )
        yield server


def named(api_version, kind, name):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}}


def pods(objects):
    return [
        {
            **named("v1", "Pod", role),
            "metadata": {"name": role, **group["template"]["metadata"]},
            "spec": group["template"]["spec"],
        }
        for role, group in groups(objects).items()
    ]


def test_every_object_passes_strict_validation(server, objects):
    created = server.create(objects, *DRY_RUN, "--warnings-as-errors")
    assert len(created.stdout.splitlines()) == len(objects)


def test_a_misspelt_field_deep_in_the_ray_cluster_is_refused(server):
    objects = render({"decode": {"tolerations": [{"key": "gpu", "opertor": "Exists"}]}})
    refused = server.create([the(objects, "RayCluster")], *DRY_RUN, check=False)
    assert 'unknown field "spec.workerGroupSpecs[1].template.spec.tolerations[0].opertor"' in refused.stderr


def test_the_pods_are_valid_and_meet_the_restricted_level(server, objects):
    created = server.create(pods(objects), *DRY_RUN, "--warnings-as-errors")
    assert len(created.stdout.splitlines()) == len(ROLES)


def test_pods_that_may_gain_privileges_are_refused(server):
    objects = render({"securityContext": {"allowPrivilegeEscalation": True}})
    refused = server.create(pods(objects), *DRY_RUN, check=False)
    assert refused.stderr.count('violates PodSecurity "restricted') == len(ROLES)


def test_an_upgrade_keeps_the_keys_and_changes_the_settings(server):
    def data(kind, name):
        return json.loads(server.run("kubectl", "get", kind, name, "--output=json").stdout)["data"]

    server.run("helm", "install", "chat", CHART)
    keys = data("secret", "baton-chat-keys")
    server.run("helm", "upgrade", "chat", CHART, "--set=settings.decode.slots=7")

    assert "slots: 7" in data("configmap", "baton-chat")["settings.yaml"]
    assert data("secret", "baton-chat-keys") == keys
    assert keys["api-keys"] != keys["admin-key"]
