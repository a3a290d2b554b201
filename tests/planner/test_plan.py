"""The memory planner."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import transformers
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from expertd.cli import app
from expertd.config.commands import ServeConfig
from expertd.config.groups import MemoryConfig, ModelConfig
from expertd.hardware.topology import DeviceLayout, HostState
from expertd.models.locate import open_source
from expertd.models.native import NativeSource
from expertd.models.state import PoolSizes
from expertd.planner.plan import GIB, MIB, NCCL_LINK_BYTES, KVBudget, kv_budget, plan, roles_of
from expertd.planner.requirements import requirements_of
from expertd.planner.step_size import plan_steps
from expertd.router.main import _plan_memory
from expertd.runtime import process
from expertd.runtime.addresses import Address
from expertd.runtime.errors import ExpertdError
from expertd.supervisor import dry_run
from expertd.supervisor import main as supervisor
from expertd.supervisor.dry_run import print_plan
from expertd.supervisor.survey import survey
from expertd.weights.experts import slot_bytes
from expertd_kernels import Format
from expertd_kernels.cpu import CpuKernels
from tests.support import models
from tests.support.engines import Parts, implied_requirements
from tests.support.servers import Command

GB = 10**9
ONE_GPU, CPU = DeviceLayout(("cuda:0",), ()), DeviceLayout(("cpu",), ("cpu", "cpu"))
SEVERAL_ROUTERS = [
    DeviceLayout(("cpu",) * 3, ("cpu", "cpu")),
    DeviceLayout(("cpu", "cpu"), ()),
    DeviceLayout(("cuda:0", "cuda:1"), ("cpu",)),
]


@pytest.fixture(scope="module")
def qwen_folder(tmp_path_factory):
    """Only a config, with Qwen3-30B-A3B's sizes."""
    folder = tmp_path_factory.mktemp("qwen")
    transformers.MixtralConfig(
        vocab_size=151936,
        hidden_size=2048,
        intermediate_size=768,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_local_experts=128,
        num_experts_per_tok=8,
        max_position_embeddings=40960,
        dtype="bfloat16",
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def qwen(qwen_folder):
    return implied_requirements(qwen_folder)


def planned(requirements, layout, free, **memory):
    return plan(
        requirements, roles_of(layout, requirements.experts.count, "auto"), free, MemoryConfig(**memory)
    )


def held(one, requirements):
    return (
        one.overhead + one.dense + one.kv + min(one.experts, one.role.experts * requirements.experts.largest)
    )


def test_qwen3_30b_on_one_24_gb_gpu_with_64_gb_of_ram(qwen):
    assert (qwen.experts.count, qwen.experts.largest, qwen.kv.state.full) == (6144, 9 * MIB, 96 * 1024)
    assert (qwen.dense + qwen.experts.count * qwen.experts.largest) / 2 == pytest.approx(
        30.5e9, rel=0.005
    )  # its parameters
    (router, _), kv = planned(qwen, ONE_GPU, {"cuda:0": 24 * GB, "cpu": 64 * GB})
    assert 21 * GB < held(router, qwen) <= 0.9 * 24 * GB
    assert kv.max_model_len == 32768 and router.experts > 13 * GB - qwen.graph_scratch
    assert 31 * GB < router.pinned <= 32 * GB


def test_options_are_kept(qwen):
    memory = {"kv_memory": 4 * GIB, "expert_memory": 9 * GIB, "host_memory": 45 * GIB, "max_model_len": 4096}
    (router, _), kv = planned(qwen, ONE_GPU, {"cuda:0": 24 * GB, "cpu": 64 * GB}, **memory)
    assert (router.kv, router.experts, router.pinned, kv.max_model_len) == (4 * GIB, 9 * GIB, 45 * GIB, 4096)


def test_what_the_experts_leave_on_a_gpu_goes_to_the_kv_cache(qwen):
    layout = DeviceLayout(("cuda:0",), ("cuda:1",))
    (router, worker, _), _ = planned(qwen, layout, {"cuda:0": 80 * GB, "cuda:1": 80 * GB, "cpu": 64 * GB})
    assert (router.experts, worker.experts) == (27 * GIB, 54 * GIB)
    assert router.kv > 38 * GB - qwen.graph_scratch - NCCL_LINK_BYTES
    assert router.pinned == worker.pinned == 2 * qwen.experts.largest


def test_idle_experts_get_only_the_host_memory_that_nothing_else_needs(qwen):
    def idle(layout=ONE_GPU, ram=256 * GB, gpu=80 * GB, **memory):
        return planned(qwen, layout, {"cuda:0": gpu, "cpu": ram}, **memory).budgets[0].idle

    assert idle() == 54 * GIB and idle(idle_offload=0) == idle(gpu=24 * GB) == 0
    assert 30 * GB < idle(ram=64 * GB) < 32 * GB and idle(host_memory=GIB) == 111 * 9 * MIB
    mixed, free = DeviceLayout(("cuda:0",), ("cpu", "cpu")), {"cuda:0": 80 * GB, "cpu": 56 * GB}
    (router, *others), (_, *without) = (planned(qwen, mixed, free, idle_offload=s).budgets for s in (1, 0))
    assert others == without
    assert 0 < router.host_memory < 0.9 * 56 * GB - sum(held(one, qwen) for one in others)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        (["--imagine-gpus=48GB"], 4096),
        (["--imagine-gpus=16GB"], 2048),
        (["--imagine-gpus=48GB", "--max-batch-tokens=512"], 512),
        (["--imagine-gpus=48GB", "--max-batch-tokens=64", "--offload-batch-tokens=2000"], 2000),
        (["--imagine-gpus=48GB", "--max-batch-tokens=8192"], 8192),
        (["--imagine-gpus=80GB"], 512),
        (["--imagine-gpus=none", "--imagine-ram=32GB"], 2048),
        (["--imagine-gpus=none"], 512),
    ],
)
def test_steps_grow_only_where_experts_are_offloaded_and_only_if_no_size_is_given(
    qwen_folder, monkeypatch, capsys, options, tokens
):
    configs = []
    monkeypatch.setattr(process, "run", lambda main, *_: main())
    monkeypatch.setattr(dry_run, "print_plan", configs.append)
    app(["serve", str(qwen_folder), "--dry-run", "--imagine-ram=128GB", *options], standalone_mode=False)
    (config,) = configs
    host, source = survey(config), NativeSource(qwen_folder, has_weights=False)
    (router,) = supervisor._router_configs(config, host, [Address("127.0.0.1", 1)], qwen_folder)
    router = replace(router, max_batch_tokens=int(router.max_batch_tokens))  # as its process parses it
    model, _ = plan_steps(source, router, lambda model: _plan_memory(router, model, router.device, 0))
    assert model.max_batch_tokens == tokens
    if tokens > 512:
        print_plan(config)
        assert f"A step has up to {tokens} tokens" in capsys.readouterr().out


@pytest.mark.parametrize("value", ["0", "8193", "-1", "many"])
def test_a_step_size_out_of_range_is_refused(value):
    with pytest.raises(typer.BadParameter, match="from 1 to 8192"):
        app(["serve", "model", "--dry-run", f"--max-batch-tokens={value}"], standalone_mode=False)


@pytest.mark.parametrize(("threads", "expected"), [(None, [5, 5, 5, None]), (2, [2] * 4)])
def test_a_hosts_gpu_workers_divide_its_cores(monkeypatch, tmp_path, threads, expected):
    monkeypatch.setattr(supervisor, "usable_cores", lambda: 16)
    config, addresses = ServeConfig(model="", threads=threads), [Address("127.0.0.1", 1)]
    layout = DeviceLayout(("cuda:0",), ("cuda:1", "cuda:2", "cpu"))
    (router,) = supervisor._router_configs(config, HostState(layout, {}), addresses, tmp_path)
    workers = supervisor._worker_configs(config, layout, addresses)
    assert [one.threads for one in (router, *workers)] == expected


def test_each_nccl_link_takes_memory_at_both_ends(qwen):
    layout = DeviceLayout(("cuda:0",), ("cuda:1", "cuda:2", "cpu"))
    free = dict.fromkeys(layout.devices, 80 * GB)
    nccl, gloo = (
        plan(qwen, roles_of(layout, 6144, link), free, MemoryConfig()).budgets for link in ("auto", "gloo")
    )
    links = [(one.overhead - other.overhead) / NCCL_LINK_BYTES for one, other in zip(nccl, gloo, strict=True)]
    assert links == [2, 1, 1, 0, 0]


def test_gpu_routers_each_hold_what_the_shared_workers_do_not(qwen):
    layout = DeviceLayout(("cuda:0", "cuda:1"), ("cuda:2", "cuda:3", "cuda:4"))
    free = dict.fromkeys(["cpu", *layout.devices], 80 * GB) | {"cuda:1": 12 * GB}
    budgets, kv = planned(qwen, layout, free)
    assert [(one.role.experts, one.role.nccl_links, one.dense) for one in budgets[:-1]] == [
        *[(1536, 3, qwen.dense)] * 2,
        *[(1536, 2, 0)] * 3,
    ]
    large, small = (kv_budget(qwen, one, MemoryConfig()) for one in budgets[:2])
    assert kv == small and small.max_model_len < large.max_model_len


def test_cpu_routers_each_get_a_kv_cache_and_are_refused_if_not_all_fit(qwen):
    layout = DeviceLayout(("cpu",) * 3, ("cpu", "cpu"))
    budgets, _ = planned(qwen, layout, {"cpu": 128 * GB})
    assert [one.kv for one in budgets] == [4 * GIB] * 3 + [0] * 3
    assert planned(qwen, CPU, {"cpu": 32 * GB}, kv_memory=8 * GIB).kv
    with pytest.raises(ExpertdError, match=r"24\.0 GiB for --kv-memory"):
        planned(qwen, layout, {"cpu": 32 * GB}, kv_memory=8 * GIB)


def test_a_dry_run_has_a_row_for_each_router(qwen_folder, capsys):
    imagined = {"imagine_gpus": [80 * GB] * 3, "imagine_ram": 64 * GB}
    print_plan(ServeConfig(model=str(qwen_folder), routers=2, dry_run=True, **imagined))
    printed = capsys.readouterr().out
    assert "It fits whole." in printed
    rows = re.findall(r"(\w+ \d) +(cuda:\d) .* 3072 of 3072", printed)
    assert rows == [("router 0", "cuda:0"), ("router 1", "cuda:1"), ("worker 0", "cuda:2")]


def test_shared_workers_are_named_after_every_routers_own():
    layout = DeviceLayout(("cuda:0", "cuda:1"), ("cuda:2", "cpu"))
    workers = supervisor._worker_configs(ServeConfig(model=""), layout, [])
    assert [one.name for one in workers] == ["worker-2", "worker-3"]


def test_only_a_gpu_router_keeps_decode_scratch_for_its_graphs(qwen, qwen_folder):
    source = NativeSource(qwen_folder, has_weights=False)
    decode, free = requirements_of(source, 256).router_scratch, {"cuda:0": 80 * GB, "cpu": 80 * GB}
    assert requirements_of(source, 4096).graph_scratch == decode > requirements_of(source, 8).graph_scratch
    for layout, extra in [(ONE_GPU, decode), (CPU, 0)]:
        router, without = (planned(one, layout, free)[0][0] for one in (qwen, replace(qwen, graph_scratch=0)))
        assert router.overhead - without.overhead == extra


def test_a_tight_fit_keeps_a_usable_context_and_pins_only_what_is_left(qwen):
    memory = {"expert_memory": 17 * GIB}
    (router, _), kv = planned(qwen, ONE_GPU, {"cuda:0": 24 * GB, "cpu": 3 * GIB // 2}, **memory)
    assert kv.max_model_len == 2048 and 100 * MIB < router.pinned <= 128 * MIB  # half of what is left
    with pytest.raises(ExpertdError, match="for --host-memory"):
        planned(qwen, ONE_GPU, {"cuda:0": 24 * GB, "cpu": 4 * GB}, host_memory=9 * GB)


def test_a_cpu_gets_the_whole_context_if_memory_allows(qwen):
    long = replace(qwen, kv=replace(qwen.kv, context=131072))
    assert planned(long, CPU, {"cpu": 128 * GB}).kv == KVBudget(PoolSizes(8192), 1024, 131072)
    assert 32768 < planned(long, CPU, {"cpu": 78 * GB}).kv.max_model_len < 131072  # what the experts leave
    assert (
        planned(qwen, CPU, {"cpu": 128 * GB}).kv.pools.blocks == 2730
    )  # 4 GiB, which is more than a context


@pytest.mark.parametrize(
    ("memory", "message"),
    [
        ({"expert_memory": 8 * MIB}, "--expert-memory is 8.0 MiB, but one expert takes 9.0 MiB"),
        ({"expert_memory": 0}, "one expert takes"),
        ({"expert_memory": 23 * GB}, "cuda:0 has 22.4 GiB free, but needs at least .* for --expert-memory"),
        ({"kv_memory": 1}, "one block takes"),
        ({"kv_memory": GIB, "max_model_len": 20000}, "--max-model-len 20000 takes 1.8 GiB"),
        ({"max_model_len": 50000}, "context is 40960"),
    ],
)
def test_what_cannot_work_is_explained(qwen, memory, message):
    with pytest.raises(ExpertdError, match=message):
        planned(qwen, ONE_GPU, {"cuda:0": 24 * GB, "cpu": 64 * GB}, **memory)


sizes = st.integers(0, 200).map(lambda n: int(1.05**n * 20 * MIB))


@settings(max_examples=300)
@given(
    st.sampled_from(
        [
            ONE_GPU,
            CPU,
            DeviceLayout(("cpu",), ()),
            DeviceLayout(("cuda:0",), ("cuda:1", "cpu")),
            *SEVERAL_ROUTERS,
        ]
    ),
    st.tuples(*[st.integers(4, 200).map(lambda n: n * GB)] * 3),
    st.builds(
        MemoryConfig, **dict.fromkeys(("kv_memory", "expert_memory", "host_memory"), st.none() | sizes)
    ),
)
def test_no_plan_exceeds_a_device_or_an_option(qwen, layout, frees, memory):
    free = dict(zip(("cpu", "cuda:0", "cuda:1"), frees, strict=True))
    try:
        budgets, kv = planned(qwen, layout, free, **vars(memory))
    except ExpertdError:
        # Defaults fit wherever the dense weights do.
        assert memory != MemoryConfig() or min(frees) < 8 * GB * len(layout.routers)
        return
    pinned = sum(one.host_memory for one in budgets)
    for device, size in free.items():
        assert (
            sum(held(one, qwen) for one in budgets if one.role.device == device) + pinned * (device == "cpu")
            <= size
        )
    assert pinned <= (memory.host_memory or pinned) and kv.pools.blocks >= 1
    assert all(
        qwen.experts.largest <= one.experts <= (memory.expert_memory or one.experts)
        for one in budgets
        if one.role.experts
    )


@pytest.mark.parametrize("family", models.FAMILIES)
def test_the_config_alone_gives_the_real_sizes(family, tmp_path):
    model = models.build(family).bfloat16()
    parts = Parts(models.save(model, tmp_path))
    requirements = implied_requirements(tmp_path)
    assert requirements == parts.requirements
    elsewhere = re.compile(r"\.experts\.|ngram_embedding|visual|vision|projector")
    dense = sum(weights.nbytes for name, weights in model.named_parameters() if not elsewhere.search(name))
    assert requirements.experts.largest == slot_bytes(parts.layers)
    sizes = requirements.kv.state
    for pools, planned in [
        ((1, 0, 0), 16 * sizes.full),
        ((0, 1, 0), 16 * sizes.windowed),
        ((0, 0, 1), sizes.recurrent),
    ]:
        arrays = tree_leaves(parts.decoder.new_states(PoolSizes(*pools)))
        assert planned == sum(getattr(array, "nbytes", 0) for array in arrays)
    assert dense <= requirements.dense <= 1.1 * dense


def loaded_bytes(source):
    """What loading it hands to the kernels."""

    class Counting(CpuKernels):
        def upload(self, values):
            sizes.append(values.nbytes)
            return values

        def matrix(self, weight):
            count(weight)
            return super().matrix(weight)

        def expert_table(self, shape, format):
            return SimpleNamespace(
                put=lambda _, expert: [*map(count, filter(None, expert))],
                warm_up=lambda: None,
                flush=lambda: None,
            )

    def count(weight):
        sizes.extend(part.nbytes for part in (weight.values, weight.bias) if part is not None)

    sizes = []
    source.load(Counting())
    return sum(sizes)


@pytest.mark.parametrize("quantize", [None, Format.INT4])
@pytest.mark.parametrize("family", models.FAMILIES)
def test_the_plan_counts_each_byte_that_the_router_loads(family, quantize, tmp_path):
    source = NativeSource(models.save(models.build(family).bfloat16(), tmp_path), quantize)
    assert requirements_of(source, 512).dense == loaded_bytes(source)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_head_that_is_stored_though_tied_is_counted(backend, tmp_path):
    def dense(**options):
        return requirements_of(
            open_source(tmp_path, ModelConfig(model="", backend=backend), **options), 1
        ).dense

    models.save(models.build("granitemoe", tie_word_embeddings=False), tmp_path)
    untied = dense()
    models.edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert dense() == untied == dense(has_weights=False) + 4 * models.VOCAB * 60


def test_a_dry_run_passes_over_lfs_pointers_but_not_a_truncated_file(tmp_path, capsys):
    models.save(models.build("granitemoe"), tmp_path)
    weights, config = tmp_path / "model.safetensors", ServeConfig(model=str(tmp_path), dry_run=True)
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(ExpertdError, match="is truncated"):
        print_plan(config)
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    print_plan(config)
    assert "It fits whole" in capsys.readouterr().out


@pytest.mark.slow
def test_a_dry_run_needs_only_the_config(qwen_folder):
    hardware = "--dry-run", "--imagine-ram=64GB"
    with Command("serve", qwen_folder, *hardware, "--imagine-gpus=24GB") as fits:
        with Command("serve", qwen_folder, *hardware, "--imagine-gpus=4GB") as too_small:
            assert "it does not fit: cuda:0 has 3.7 GiB free" in too_small.failure()
        assert fits.process.wait(90) == 0
        assert "of 6144" in fits.output and "offloaded. A request may have 32768 tokens" in fits.output
