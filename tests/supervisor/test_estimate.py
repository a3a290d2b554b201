"""A dry run's estimate: its options, what it says on given rates, and that it can time any kind of model."""

import errno
import json
import os
import re

import pytest
import typer

from expertd.cli import app
from expertd.config.commands import ServeConfig
from expertd.config.imagined import ImaginedHost, ImaginedLink
from expertd.models.native import NativeSource
from expertd.planner.cost_model import KernelRates
from expertd.planner.requirements import served_experts
from expertd.planner.workload import workload_of
from expertd.runtime import process
from expertd.runtime.errors import ExpertdError
from expertd.supervisor import calibration, dry_run, estimate
from expertd.worker.offload import direct
from expertd_kernels import Format
from tests.support import ggufs

GRANITE = {"model_type": "granitemoe", "dtype": "bfloat16", "vocab_size": 49155, "tie_word_embeddings": True}
GRANITE |= {"hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 24}
GRANITE |= {"num_attention_heads": 16, "num_key_value_heads": 8}
GRANITE |= {"num_local_experts": 32, "num_experts_per_tok": 8}
SMALL = GRANITE | {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 1}


def folder_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def granite(tmp_path):
    return folder_of(tmp_path, GRANITE)


@pytest.fixture
def serve(monkeypatch, capsys):
    def serve(model, *options):
        app(["serve", str(model), "--dry-run", "--imagine-gpus=none", *options], standalone_mode=False)
        return capsys.readouterr().out

    monkeypatch.setattr(process, "run", lambda main, *_: main())
    monkeypatch.setattr(calibration, "_KERNEL_SECONDS", 0)
    monkeypatch.setattr(calibration, "_DISK_SECONDS", 0)
    return serve


@pytest.fixture
def given_rates(monkeypatch):
    monkeypatch.setattr(estimate, "measure_kernels", lambda *_: [KernelRates(25e9, 140e9)] * 2)


def rows(output):
    """Each row's experts on each host, its offloaded ones, and its two speeds."""
    found = re.findall(r"  ([\d, ]+?)  +(\d+) +([\d.,]+) tokens/s +([\d.,]+) tokens/s", output)
    return [(placed.strip(), *(float(one.replace(",", "")) for one in rest)) for placed, *rest in found]


def test_granites_token_takes_what_the_manual_says(granite):
    def work(format=None, tokens=512):
        source = NativeSource(granite, format, has_weights=False)
        return workload_of(source.token_path(), served_experts(source), tokens)

    plain, int4 = work(), work(Format.INT4)
    assert (plain.projection_bytes + plain.head_bytes) // 10**6 == 253
    assert round(plain.layers * plain.top_k * plain.expert_bytes / 1e6) == 604
    assert (plain.link_bytes, plain.rows_per_expert, work(tokens=256).rows_per_expert) == (6144, 128, 64)
    assert int4.expert_bytes < 0.3 * plain.expert_bytes and int4.head_bytes < 0.55 * plain.head_bytes
    assert (int4.expert_flops, int4.projection_flops) == (plain.expert_flops, plain.projection_flops)


def test_a_host_with_room_takes_what_is_offloaded(serve, granite, given_rates):
    output = serve(granite, "--imagine-ram=2200MiB", "--expert-memory=300MiB", "--imagine-host=4GiB")
    alone, helped = rows(output)
    assert (alone[:2], helped[:2]) == (("768", 568), ("200, 568", 0))
    assert helped[2] > 1.5 * alone[2] and "Host 1 would make decode" in output
    assert "Assumed: its disk reads 1.00 GB/s, since the weights are not on this host" in output


@pytest.mark.parametrize(
    ("ram", "host", "link", "expected"),
    [
        ("16GiB", "16GiB", "1Gbit", "decode: everything fits already, and the link is too slow."),
        ("1500MiB", "16GiB", "100Mbit", "would slow prefill: the link is too slow."),
        ("1500MiB", "16GiB,speed=0.01", "10Gbit", "would not help decode: it is too slow or too small"),
        ("1500MiB", "16GiB,speed=0.6", "10Gbit", "would slow prefill: it computes the offloaded experts"),
        ("16GiB", "16GiB,speed=0.01", "10Gbit", "would not help prefill: everything fits already."),
    ],
)
def test_it_says_why_a_host_would_not_help(serve, granite, given_rates, ram, host, link, expected):
    assert expected in serve(
        granite, f"--imagine-ram={ram}", f"--imagine-host={host}", f"--imagine-link={link}"
    )


def test_no_host_helps_a_router_that_takes_most_of_the_time(serve, tmp_path, given_rates):
    folder = folder_of(tmp_path, GRANITE | {"intermediate_size": 32})
    output = serve(folder, "--imagine-ram=16GiB", "--imagine-host=16GiB,speed=4")
    assert re.search(r"not help decode: everything fits already, and the router's own share is \d\d%", output)


def test_a_plain_dry_run_measures_nothing(serve, granite, monkeypatch):
    monkeypatch.setattr(estimate, "measure_kernels", None)
    assert serve(granite, "--imagine-ram=16GiB").endswith("It fits whole. A request may have 2048 tokens.\n")


def test_a_gpu_gets_no_estimate(serve, granite):
    output = serve(granite, "--imagine-gpus=24GB", "--imagine-ram=16GiB", "--estimate")
    assert "There is no estimate of speed for a GPU" in output and not rows(output)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, []),
        ({}, ["--quantize=int4", "--workers=0", "--max-batch-tokens=1"]),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, []),
        ({"model_type": "gpt_oss", "head_dim": 16, "quantization_config": {"quant_method": "mxfp4"}}, []),
    ],
    ids=["bfloat16", "int4", "float8", "mxfp4"],
)
def test_the_kernels_are_timed_from_a_config_alone(serve, tmp_path, changes, options):
    cores = os.sched_getaffinity(0)
    ((placed, offloaded, *_),) = rows(serve(folder_of(tmp_path, SMALL | changes), "--estimate", *options))
    assert (placed, offloaded, os.sched_getaffinity(0)) == ("32", 0, cores)


def test_a_gguf_files_disk_is_timed_unless_it_refuses_direct_io(serve, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    file = ggufs.write(tmp_path / "a.gguf", *ggufs.granite({"_exps": Format.Q4_K, "attn_q": Format.Q6_K}))
    monkeypatch.setattr(os, "O_DIRECT", 0)  # The test's folder may be on a file system without it.
    assert "Measured: its disk reads" in serve(file, "--estimate")
    monkeypatch.setattr(direct, "_DirectShard", refuse)
    assert "since the weights cannot be read with direct I/O" in serve(file, "--estimate")


def test_the_options_come_from_the_command_line_the_environment_or_a_file(serve, tmp_path, monkeypatch):
    configs, file = [], tmp_path / "a.toml"
    monkeypatch.setattr(dry_run, "print_plan", configs.append)
    serve("m", *["--imagine-host=1GiB"] * 2, "--imagine-host=2GiB,speed=.5", "--imagine-link=2.5Gbit/s,2ms")
    file.write_text('imagine-host = ["1GiB", "1GiB", "2GiB,speed=0.5"]\nimagine-link = "2500Mbit,2000us"')
    serve("m", f"--config={file}")
    monkeypatch.setenv("EXPERTD_IMAGINE_HOST", "1GiB 1GiB 2GiB,speed=0.5")
    monkeypatch.setenv("EXPERTD_IMAGINE_LINK", "2.5gbps,2ms")
    serve("m")
    hosts = ImaginedHost(2**30), ImaginedHost(2**30), ImaginedHost(2**31, 0.5)
    assert [(one.imagine_host, one.imagine_link) for one in configs] == [
        (hosts, ImaginedLink(2.5e9, 2e-3))
    ] * 3


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--imagine-host=big", "is not a size"),
        ("--imagine-host=8GiB,8GiB", "repeat the option for more"),
        ("--imagine-host=8GiB,speed=0", "must be above 0"),
        ("--imagine-host=16", "--imagine-host 16 B is too small"),
        ("--imagine-link=1GB", "is not a link such as"),
        ("--imagine-link=1Gbit,3", "is not a link such as"),
        ("--imagine-link=0Mbit", "must be above 0"),
    ],
)
def test_a_bad_host_or_link_is_refused(serve, tmp_path, option, message):
    with pytest.raises((typer.BadParameter, ExpertdError), match=message):
        serve(folder_of(tmp_path, SMALL), option)


def test_an_estimate_needs_a_dry_run():
    with pytest.raises(ExpertdError, match="need --dry-run"):
        ServeConfig(model="m", imagine_host=[ImaginedHost(2**30)])
