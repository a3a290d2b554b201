"""The files in deploy/, as their own tools read them."""

import json
import os
import re
import shutil
import subprocess

import pytest
import typer
import yaml

from expertd.cli import app
from expertd.hardware import gpus
from expertd.runtime.process import DRAIN_SECONDS
from tests.support.deploy import DEPLOY, compose_services
from tests.support.servers import EXPERTD

VARIABLES = {"EXPERTD_CLUSTER_TOKEN": "sesame"}


def run(tool, *arguments, env=VARIABLES):
    if not (found := shutil.which(tool)):
        pytest.skip(f"{tool} is not installed; `make deploy-tools` gets all but systemd")
    return subprocess.run([found, *arguments], cwd=DEPLOY, env=env, capture_output=True, text=True)


def output(*command):
    result = run(*command)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def parse(arguments, environment, monkeypatch):
    """The options that `expertd` would take from these. It refuses a variable that no command reads."""
    commands = typer.main.get_command(app).commands
    known = {option.envvar for command in commands.values() for option in command.params}
    assert {name for name in environment if name.startswith("EXPERTD_")} <= known
    monkeypatch.setattr(os, "environ", environment)
    return commands[arguments[0]].make_context("expertd", arguments[1:]).params


def test_compose_reads_the_file_as_the_namespace_test_does():
    config = json.loads(output("docker-compose", "--profile=monitoring", "config", "--format=json"))[
        "services"
    ]
    assert config.keys() == {"api", "router", "worker", "prometheus", "grafana"}
    for name, service in compose_services(VARIABLES).items():
        assert all(config[name].get(key) == service.get(key) for key in ("command", "environment", "restart"))
        assert all(port["host_ip"] == "127.0.0.1" for port in config[name].get("ports", []))
        for mount in config[name].get("volumes", []):
            assert mount["type"] == "volume" or (DEPLOY / mount["source"]).exists()


def test_compose_needs_no_variable_since_its_processes_share_a_token_file():
    config = json.loads(run("docker-compose", "config", "--format=json", env={}).stdout)["services"]
    assert len(config) == 3
    for service in config.values():
        folder = service["environment"]["EXPERTD_CLUSTER_TOKEN_FILE"].rpartition("/")[0]
        assert not service["environment"]["EXPERTD_CLUSTER_TOKEN"]
        assert ("secrets", folder) in [(mount["source"], mount["target"]) for mount in service["volumes"]]


def test_the_gpu_file_gives_the_router_and_each_worker_a_claim(monkeypatch, tmp_path):
    files = "--file=compose.yaml", "--file=compose.gpu.yaml"
    config = json.loads(output("docker-compose", *files, "config", "--format=json"))["services"]
    stages = re.findall(r" AS (\S+)", (DEPLOY / "Dockerfile").read_text())
    assert [config[name]["build"]["target"] for name in ("api", "router", "worker")] == ["cpu", "gpu", "gpu"]
    assert {"cpu", "gpu"} <= set(stages)
    for service in (config["router"], config["worker"]):
        claims = service["environment"]["EXPERTD_CLAIM_GPU"]
        assert {mount["target"] for mount in service["volumes"]} == {"/models", "/secrets", claims}
        assert service["deploy"]["resources"]["reservations"]["devices"][0]["count"] == -1
        environment = service["environment"] | {"EXPERTD_CLAIM_GPU": str(tmp_path)}
        assert parse(service["command"], environment, monkeypatch)["cluster_token"] == "sesame"


@pytest.mark.parametrize("overlay", ["cpu", "gpu"])
def test_the_manifests_build_and_their_commands_parse(overlay, monkeypatch):
    objects = list(yaml.safe_load_all(output("kubectl", "kustomize", f"kubernetes/{overlay}")))
    (settings,) = [one for one in objects if one["kind"] == "ConfigMap"]
    pods = [one["spec"]["template"]["spec"] for one in objects if "template" in one.get("spec", {})]
    assert len(pods) == 3
    for pod in pods:
        (container,) = pod["containers"]
        assert pod["enableServiceLinks"] is False and pod["securityContext"]["runAsNonRoot"]
        assert container["image"] == f"expertd:{overlay}"
        assert container["envFrom"][0]["configMapRef"]["name"] == settings["metadata"]["name"]
        probes = [container[f"{kind}Probe"] for kind in ("startup", "liveness", "readiness")]
        asked = [
            probe["grpc"].get("service") if "grpc" in probe else probe["httpGet"]["path"] for probe in probes
        ]
        assert asked in (["live", "live", None], ["/health/live", "/health/live", "/health"])
        options = parse(container["args"], settings["data"], monkeypatch)
        address = options.get("listen") or options.get("bind") or f"{options['host']}:{options['port']}"
        assert str(address) == f"0.0.0.0:{container['ports'][0]['containerPort']}"
        cards = container["resources"].get("limits", {}).get("nvidia.com/gpu", 0)
        assert cards == (overlay == "gpu" and container["args"][0] != "api")
        assert (options.get("device") == "cuda:0") == bool(cards)


def test_the_gpu_image_looks_for_a_mounted_driver_and_keeps_compiled_kernels_on_the_volume():
    stages = (DEPLOY / "Dockerfile").read_text().split("\nFROM ")
    (stage,) = [one for one in stages if one.startswith("runtime AS gpu\n")]
    variables = dict(re.findall(r"([A-Z_]+)=(\S+)", stage))
    assert variables["LD_LIBRARY_PATH"] == str(gpus._MOUNTED_DRIVER)
    assert variables["TRITON_CACHE_DIR"].startswith("/models/")
    assert "NVIDIA_DRIVER_CAPABILITIES" in variables  # without it a missing driver is not logged


def test_systemd_takes_the_unit_whose_command_parses_with_the_manuals_file(tmp_path, monkeypatch):
    unit = (DEPLOY / "expertd.service").read_text()
    settings = dict(re.findall(r"(?m)^(\w+)=(.*)", unit))
    program, *arguments, file = settings["ExecStart"].split()
    manual = (DEPLOY.parent / "docs/deploy.md").read_text()
    assert file in manual and int(settings["TimeoutStopSec"]) > DRAIN_SECONDS + 10
    (tmp_path / "a.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", manual)[1])
    assert parse([*arguments, str(tmp_path / "a.toml")], {}, monkeypatch)["host"] == "0.0.0.0"
    monkeypatch.undo()

    (tmp_path / "expertd.service").write_text(unit.replace(program, EXPERTD))
    verdict = run("systemd-analyze", "verify", tmp_path / "expertd.service")
    assert verdict.returncode == 0 and "expertd.service" not in verdict.stderr, verdict.stderr


def test_prometheus_takes_its_settings_the_alerts_and_the_dashboards_queries(tmp_path):
    assert "7 rules found" in output("promtool", "check", "config", "monitoring/prometheus.yaml")
    panels = json.loads((DEPLOY / "monitoring/grafana/dashboards/expertd.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m") for one in panels for target in one["targets"]
    ]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(rules)} rules found" in output("promtool", "check", "rules", tmp_path / "rules.yaml")
