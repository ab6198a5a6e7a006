"""The manifests fit Kubernetes' schemas and Baton's own flags."""

import re
from pathlib import Path

import jsonpatch
import kubernetes_validate
import pytest
import yaml

from baton.cli.main import command_parser
from baton.core.errors import StartupError
from baton.deploy.secret import cluster_secret
from baton.transport.joining import RouterAddress

DEPLOY = Path(__file__).parent.parent / "deploy"
MANIFESTS = [manifest for path in sorted(DEPLOY.glob("*.yaml")) for manifest in yaml.safe_load_all(path.read_text())]
OVERLAY = yaml.safe_load((DEPLOY / "gpu/kustomization.yaml").read_text())


def patched(manifests, folder):
    """Those that the overlay in this folder changes."""
    results = {}
    for patch in yaml.safe_load((DEPLOY / folder / "kustomization.yaml").read_text())["patches"]:
        for manifest in manifests:
            target, name = patch["target"], manifest["metadata"]["name"]
            if manifest["kind"] == target["kind"] and re.fullmatch(target["name"], name):
                steps = yaml.safe_load((DEPLOY / folder / patch["path"]).read_text())
                results[name] = jsonpatch.apply_patch(results.get(name, manifest), steps)
    return list(results.values())


GPU_WORKERS = patched(MANIFESTS, "gpu")
RANKED_WORKERS = patched(GPU_WORKERS, "ranks")


@pytest.mark.parametrize(
    "manifest", MANIFESTS + GPU_WORKERS + RANKED_WORKERS, ids=lambda one: f"{one['kind']} {one['metadata']['name']}"
)
def test_schemas(manifest):
    kubernetes_validate.validate(manifest, "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest | {"misspelt": 1}, "1.33", strict=True)


def test_each_container_runs_a_real_command_on_the_ports_that_it_declares():
    containers = [one["spec"]["template"]["spec"]["containers"][0] for one in MANIFESTS if one["kind"] == "Deployment"]
    assert [container["args"][0] for container in containers] == ["worker", "worker", "router"]
    for container in containers:
        arguments = vars(command_parser().parse_args(container["args"]))
        opened = {arguments[name] for name in ("port", "health_port") if name in arguments}
        assert {port["containerPort"] for port in container["ports"]} == opened


def test_workers_find_every_router_and_one_always_stays():
    named = {(one["kind"], one["metadata"]["name"]): one.get("spec") for one in MANIFESTS}
    routers, budget = named["Deployment", "baton-router"], named["PodDisruptionBudget", "baton-router"]
    assert routers["replicas"] > budget["minAvailable"] > 0 and budget["selector"] == routers["selector"]
    for role in "prefill", "decode":
        (container,) = named["Deployment", f"baton-{role}"]["template"]["spec"]["containers"]
        (url,) = command_parser().parse_args(container["args"]).router
        service = named["Service", RouterAddress.parse(url).host]
        assert (service["clusterIP"], service["selector"]) == ("None", routers["selector"]["matchLabels"])


def test_each_role_scales_on_its_own_need_as_the_routers_service_gives_it():
    named = {(one["kind"], one["metadata"]["name"]): one.get("spec") for one in MANIFESTS}
    scaled = [one["spec"] for one in yaml.safe_load_all((DEPLOY / "scaling/keda.yaml").read_text())]
    for role, spec in zip(["prefill", "decode"], scaled, strict=True):
        (container,) = named["Deployment", spec["scaleTargetRef"]["name"]]["template"]["spec"]["containers"]
        source = spec["triggers"][0]["metadata"]
        assert command_parser().parse_args(container["args"]).role == role
        assert source["valueLocation"] == f'baton:workers_needed{{role="{role}"}}'
        service, port = re.fullmatch(r"http://([\w-]+)\.default\.svc:(\d+)/metrics", source["url"]).groups()
        assert named["Service", service]["ports"][0]["port"] == int(port)


def test_workers_on_gpus_insist_on_one_and_can_be_replaced_without_a_spare():
    assert {(DEPLOY / "gpu" / one).resolve() for one in OVERLAY["resources"]} == set(DEPLOY.resolve().glob("*.yaml"))
    assert len(GPU_WORKERS) == 2
    for worker in GPU_WORKERS:
        (container,) = worker["spec"]["template"]["spec"]["containers"]
        assert command_parser().parse_args(container["args"]).device == "cuda"
        assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
        assert worker["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0


def test_a_pod_has_a_gpu_for_each_rank():
    containers = [worker["spec"]["template"]["spec"]["containers"][0] for worker in RANKED_WORKERS]
    sizes = [command_parser().parse_args(container["args"]).tensor_parallel_size for container in containers]
    assert sizes == [container["resources"]["limits"]["nvidia.com/gpu"] for container in containers] == [8, 4]


def test_the_secret(monkeypatch, tmp_path):
    monkeypatch.setenv("BATON_SECRET", "")
    with pytest.raises(StartupError, match="BATON_SECRET is empty"):
        cluster_secret(must_be_shared=False)
    monkeypatch.delenv("BATON_SECRET")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert cluster_secret(must_be_shared=True) == cluster_secret(must_be_shared=False)
    assert [(path.name, path.stat().st_mode & 0o77) for path in (tmp_path / "baton").iterdir()] == [("secret", 0)]
    (tmp_path / "baton" / "secret").write_bytes(b"\xef\xbb\xbfkey\r\n")
    assert cluster_secret(must_be_shared=True) == b"key"
    monkeypatch.setenv("XDG_CONFIG_HOME", "/dev/null")
    assert cluster_secret(must_be_shared=False) != cluster_secret(must_be_shared=False)
    with pytest.raises(StartupError, match="set BATON_SECRET"):
        cluster_secret(must_be_shared=True)
