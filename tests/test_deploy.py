"""The manifests fit Kubernetes' schemas and Baton's own flags."""

from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from baton.cli.main import command_parser
from baton.core.errors import StartupError
from baton.serve.secret import cluster_secret

MANIFESTS = [
    manifest
    for path in sorted(Path(__file__).parent.parent.glob("deploy/*.yaml"))
    for manifest in yaml.safe_load_all(path.read_text())
]


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda one: f"{one['kind']} {one['metadata']['name']}")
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
