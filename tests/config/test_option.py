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
        app.command()(as_command(main, takes_file=True))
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
        --host=::1 --port=0 --grpc-port=1 --api-key=key --cors-origin=https://a.example --cors-origin=*
        --max-queue=3
        --served-model-name=-a --served-model-name=b,c --expert-metrics --expert-memory=1.5GB --host-memory=0
        --idle-offload=0.00001 --max-model-len=9 --kv-memory=3MiB --kernels=triton --threads=3 --link=gloo
        --max-batch-tokens=7 --offload-batch-tokens=9
        --replicas=0 --rebalance=100000000000000000 --failover-wait=0 --stall-timeout=5
        --cluster-token=secret --strict-requests --cuda-graphs=off --overlap=off --speculate=off
        --log-format=json --log-level=debug --workers=3 --listen=[::1]:7000 --link-ports=7100-7199
    """.split()  # noqa: SIM905
    arguments += [
        f"--{name}={file}"
        for name in ("chat-template", "cluster-token-file", "cluster-cert", "cluster-key", "cluster-ca")
    ]
    return parse(ServeConfig, [*arguments, "--", "--a model"])


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        (RouterConfig, {"device": "cuda:1", "host_state": '[[["cpu"], []], {"cpu": 1}]'}),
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
        "routers",
        "devices",
        "dry_run",
        "imagine_ram",
        "imagine_gpus",
        "estimate",
        "imagine_host",
        "imagine_link",
    }


def test_addresses_may_be_repeated_or_listed_or_come_from_the_environment(parse):
    expected = Address("a", 1), Address("b", 2)
    assert parse(WorkerConfig, ["--join=a:1,b:2,", "--join=a:1"]).join == expected
    assert parse(WorkerConfig, [], {"EXPERTD_JOIN": "a:1,b:2"}).join == expected


FILE = """\
model = "some/model"  # the argument
port = 9000
max-queue = 5
kv_memory = "3MiB"
idle-offload = 1e-5
max-batch-tokens = 512
devices = [1, "cpu"]
cors-origin = ["https://a.example", "*"]
served-model-name = "größe"
strict-requests = true
quantize = "int8"
api-key = "sesame"
cluster-token = "open-up"
"""


@pytest.fixture
def with_file(parse, tmp_path):
    def with_file(content, arguments=(), environment=None, kind=ServeConfig):
        (file := tmp_path / "a.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return parse(kind, [f"--config={file}", *arguments], environment)

    return with_file


@pytest.mark.parametrize("content", [FILE, "\ufeff" + FILE.replace("\n", "\r\n")], ids=["unix", "notepad"])
def test_a_file_says_what_the_command_line_would(parse, with_file, content):
    arguments = """
        some/model --port=9000 --max-queue=5 --kv-memory=3MiB --idle-offload=0.00001 --max-batch-tokens=512
        --devices=1,cpu --cors-origin=https://a.example --cors-origin=* --served-model-name=größe
        --strict-requests --quantize=int8 --api-key=sesame --cluster-token=open-up
    """.split()  # noqa: SIM905
    config = with_file(content)
    assert config == parse(ServeConfig, arguments)
    assert config.largest_batch_tokens == 512  # it counts as given


def test_the_command_line_beats_the_environment_which_beats_the_file(parse, with_file, tmp_path):
    environment = {"EXPERTD_PORT": "2", "EXPERTD_MAX_QUEUE": "2", "EXPERTD_STRICT_REQUESTS": "0"}
    config = with_file(FILE, ["other", "--port=1", "--cors-origin=*"], environment)
    assert (config.model, config.port, config.cors_origin) == ("other", 1, ("*",))
    assert (config.max_queue, config.strict_requests, config.kv_memory) == (2, False, 3 * 2**20)
    assert parse(ServeConfig, [], {"EXPERTD_CONFIG": str(tmp_path / "a.toml")}).port == 9000
    assert with_file('join = "a:1,b:2"', kind=WorkerConfig).join == (Address("a", 1), Address("b", 2))


def test_a_files_secrets_reach_no_command_line_and_no_help(with_file, capsys):
    arguments, environment = command_line(derive(ApiConfig, with_file(FILE), router=[Address("a", 1)]))
    assert environment == {"EXPERTD_API_KEY": "sesame", "EXPERTD_CLUSTER_TOKEN": "open-up"}
    with pytest.raises(IndexError):  # the command did not run
        with_file(FILE, ["--help"])
    shown = capsys.readouterr().out + " ".join(arguments)
    assert "9000" in shown and "sesame" not in shown and "open-up" not in shown


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max-queu = 1", "'max-queu' is not an option of this command; did you mean max-queue?"),
        ("join = 'a:1'", "'join' is not an option of this command"),
        ("more = ['a']", "'more' is not an option"),
        ("[serve]\nport = 1", "'serve' is a table, but every option belongs at the top level"),
        ("max-queue = 1\nmax_queue = 2", "max_queue is given twice"),
        ("workers = '2'", "workers must be a whole number, without quotes"),
        ("workers = true", "workers must be a whole number"),
        ("port = [1]", "port must be a number, or a string in quotes"),
        ("revision = 1.10", "revision must be a string in quotes"),
        ("api-key = 4242", "api-key must be a string in quotes"),
        ("api-key = '42 42'", "api-key: it must be ASCII"),
        ("dry-run = 'no'", "dry-run must be true or false"),
        ("cors-origin = [['a']]", "cors-origin must be a string in quotes, or a list of them"),
        ('model = "a\\u0000"', "model holds a null character"),
        ("port = 70000", "port: '70000' is not a port"),
        ("rebalance = -1.5", "rebalance: '-1.5' is not a number of seconds"),
        ("rebalance = nan", "rebalance: 'NaN' is not a number of seconds"),
        ("max-queue = 0", "max-queue: "),
        ("link = 'tcp'", "link: "),
        ("chat-template = 'absent.jinja'", "chat-template: "),
        ("port = 1\nhost = localhost", "it is not TOML: Invalid value (at line 2, column 8)"),
        ('model = "C:\\models"', "it is not TOML: Unescaped '\\' in a string"),
        pytest.param("a = " + "[" * 5000, "it is not TOML", id="deep"),
        pytest.param(FILE.encode("utf-16"), "it is not UTF-8 text; save it as UTF-8", id="utf-16"),
        pytest.param("port = 1".encode("utf-16-le"), "it is not UTF-8 text", id="utf-16-le"),
        pytest.param(FILE.encode("cp1252"), "it is not UTF-8 text", id="cp1252"),
        pytest.param("#" * 2**21, "it is over 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_one_line_that_names_it_and_the_cause(with_file, tmp_path, content, message):
    with pytest.raises(typer.TyperException) as raised:
        with_file(content, ["model"])
    said = raised.value.format_message()
    assert said.startswith(f"{tmp_path}/a.toml: {message}") and "\n" not in said
    assert "42" not in said.removeprefix(str(tmp_path))
