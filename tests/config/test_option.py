"""An option reaches a child process as the supervisor had it."""

import os
from dataclasses import fields

import pytest
import typer

from expertd.cli.binding import as_command
from expertd.config.commands import ApiConfig, RouterConfig, ServeConfig, WorkerConfig
from expertd.config.option import command_line, derive, options_of
from expertd.runtime import process
from expertd.runtime.addresses import Address


@pytest.fixture
def parse(monkeypatch):
    def parse(kind, arguments, environment=None):
        def main(config: kind):
            parsed.append(config)

        parsed, app = [], typer.Typer()
        app.command()(as_command(main))
        with monkeypatch.context() as patch:
            patch.setattr(process, "run", lambda main, *_: main())
            patch.setattr(os, "environ", environment or {})
            app(arguments, standalone_mode=False)
        return parsed[0]

    return parse


@pytest.fixture
def serve(parse, tmp_path):
    """Every option that a child takes has a value other than its default."""
    (file := tmp_path / "a file=.pem").touch()
    arguments = """
        --revision=v2 --backend=native --quantize=int4 --set=top_k=2 --set=a:top_k=1 --set=top_k=2
        --preset=swin-moe
        --host=::1 --port=0 --grpc-port=1 --api-key=key --cors-origin=https://a.example --cors-origin=* --max-queue=3
        --served-model-name=-a --served-model-name=b,c --expert-metrics --expert-memory=1.5GB --host-memory=0
        --idle-offload=0.00001 --max-model-len=9 --kv-memory=3MiB --kernels=triton --threads=3 --link=gloo
        --max-batch-tokens=7 --offload-batch-tokens=9
        --replicas=0 --rebalance=100000000000000000 --failover-wait=0 --stall-timeout=5
        --cluster-token=secret --strict-requests --cuda-graphs=off
        --log-format=json --log-level=debug --workers=3 --listen=[::1]:7000
    """.split()  # noqa: SIM905
    arguments += [
        f"--{name}={file}" for name in ("chat-template", "cluster-cert", "cluster-key", "cluster-ca")
    ]
    return parse(ServeConfig, [*arguments, "--", "--a model"])


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        (RouterConfig, {"device": "cuda:1", "host_state": '[["cpu", []], {"cpu": 1}]'}),
        (WorkerConfig, {"join": (Address("::1", 1), Address("b", 2)), "index": 0, "name": "worker-0"}),
        (ApiConfig, {"router": (Address("a", 1),), "fd": 0}),
    ],
)
def test_a_child_parses_the_config_that_was_derived_for_it(parse, serve, kind, own):
    config = derive(kind, serve, **own)
    arguments, environment = command_line(config)
    assert parse(kind, arguments, environment) == config
    shared = {one.name: one.default for one in fields(kind) if hasattr(serve, one.name)}
    assert [name for name, default in shared.items() if getattr(config, name) == default] == []
    assert "secret" not in " ".join(arguments) + repr(config) and "--api-key=key" not in arguments


def test_every_option_of_serve_is_its_own_or_reaches_a_child():
    children = {name for kind in (RouterConfig, WorkerConfig, ApiConfig) for name in options_of(kind)}
    assert options_of(ServeConfig).keys() - children == {
        "more",
        "devices",
        "dry_run",
        "imagine_ram",
        "imagine_gpus",
    }


def test_addresses_may_be_repeated_or_listed_or_come_from_the_environment(parse):
    expected = Address("a", 1), Address("b", 2)
    assert parse(WorkerConfig, ["--join=a:1,b:2,", "--join=a:1"]).join == expected
    assert parse(WorkerConfig, [], {"EXPERTD_JOIN": "a:1,b:2"}).join == expected
