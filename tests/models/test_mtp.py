"""The MTP head against transformers' modules, and when it is left out."""

import shutil

import gguf
import numpy as np
import pytest
import torch

from expertd.config.commands import ServeConfig
from expertd.config.values import AutoChoice
from expertd.models.gguf.source import GgufSource
from expertd.models.native import NativeSource
from expertd.models.state import PoolSizes, blocks_for
from expertd.planner.mtp_plan import plan_model
from expertd.planner.plan import Role, plan
from expertd.planner.requirements import requirements_of
from expertd.router.engine.buffers import InputBuffers
from expertd.router.engine.sequence import Chunk, EngineRequest, Sequence
from expertd.router.engine.step import StepLimits
from expertd.rpc import wire
from expertd.weights.quantized_cache import open_quantized
from expertd_kernels import Format
from tests.support import ggufs, models, mtp
from tests.support.engines import Loaded
from tests.support.kernels import REFERENCE

TOKENS, DRAFTS, STORED = models.random_tokens(0, 45), [50, 60], 21


@pytest.fixture(scope="module")
def built():
    return mtp.build()


@pytest.fixture(scope="module")
def folder(built, tmp_path_factory):
    return mtp.save(*built, tmp_path_factory.mktemp("mtp"))


def head_logits(source, kernels=None):
    """The first rows are only stored. The others get logits, and so does a row for each draft."""
    parts = Loaded(source.with_mtp_head(), kernels)
    _, decoder, head = parts.loaded
    pools, end = PoolSizes(blocks_for(len(TOKENS) + len(DRAFTS)), 0, 1), len(TOKENS) - 1

    def inputs(tokens, start, end):
        sequence = Sequence(EngineRequest(tokens, 1))
        sequence.blocks = list(range(pools.blocks))
        buffers = InputBuffers(decoder, StepLimits(64, 1, 64))
        buffers.write(gathered := buffers.gather([Chunk(sequence, start, end)]))
        return buffers.views(gathered)[0]

    hidden = decoder.forward(inputs(TOKENS, 0, end), decoder.new_states(pools), parts.dispatcher)
    hidden, following, state = head.from_model(hidden), TOKENS[1:] + DRAFTS, head.new_state(pools)
    head.store(hidden[:STORED], inputs(following, 0, STORED), state)
    step = inputs(following, STORED, end)
    outputs = [head.forward(hidden[STORED:], step, state, parts.dispatcher, range(end - STORED))]
    for position in range(end, end + len(DRAFTS)):
        step = inputs(following, position, position + 1)
        outputs.append(head.forward(outputs[-1][-1:], step, state, parts.dispatcher, [0]))
    return parts.kernels.download(decoder.unembed(parts.kernels.concatenate(outputs)))


def assert_matches(built, source, kernels=None):
    expected = mtp.oracle_logits(*built, TOKENS, DRAFTS)[STORED:]
    assert expected.std() > 0.5
    np.testing.assert_allclose(head_logits(source, kernels), expected, rtol=0, atol=1e-4)


def planned(source, memory=1 << 34, *, routers=("cpu",), **options):
    config = ServeConfig(model="", **options)

    def make_plan(model):
        return plan(model, [Role("router", "cpu", True, model.experts.count)], {"cpu": memory}, config)

    return plan_model(source, config, make_plan, routers)


def assert_left_out(source, why, **options):
    result = planned(source, **options)
    assert why in result.mtp_refusal
    assert result[:3] == planned(source, speculate=AutoChoice.OFF, **options)[:3]


@pytest.mark.parametrize("kernels", [None, REFERENCE], ids=["cpu", "reference"])
def test_its_logits_match_transformers_modules(built, folder, kernels):
    assert_matches(built, NativeSource(folder), kernels)


def test_its_experts_may_be_stacked_and_its_names_under_the_model(built, tmp_path):
    mtp.save(*built, tmp_path, stacked=True)
    models.rename_tensors(tmp_path, lambda name: f"model.{name}" if name.startswith("mtp.") else name)
    assert_matches(built, NativeSource(tmp_path))


@pytest.mark.slow
def test_a_converted_head_matches_and_one_of_an_unknown_type_is_left_out(built, folder, tmp_path):
    files = [tmp_path / f"{name}.gguf" for name in ("plain", "fused", "headless")]
    options = [], ["--fuse-qkv", "--fuse-gate-up-exps"], ["--no-mtp"]
    ggufs.convert([(folder, one, ["--outtype=f32", *more]) for one, more in zip(files, options, strict=True)])
    for file in files[:2]:
        assert_matches(built, GgufSource(file))
    assert GgufSource(files[2]).with_mtp_head() is None

    metadata, tensors = ggufs.read(files[0])
    tensors["blk.3.nextn.eh_proj.weight"] = np.zeros((60, 120), np.int8), gguf.GGMLQuantizationType.I8
    assert_left_out(GgufSource(ggufs.write(tmp_path / "odd.gguf", metadata, tensors)), "eh_proj.weight in I8")


def test_the_plan_counts_it_with_and_without_the_weights(built, folder):
    source = NativeSource(folder)
    usual, result = requirements_of(source, 512), planned(source)
    dense = sum(one.nbytes for name, one in built[1].named_parameters() if ".experts." not in name)
    assert result.requirements.dense - usual.dense == dense
    assert result.requirements.experts.counts == (8, 8, 8, 8)
    assert result.requirements.kv.state.full == 2 * usual.kv.state.full
    assert planned(NativeSource(folder, has_weights=False)).requirements == result.requirements
    assert planned(source, speculate=AutoChoice.OFF).source is source
    assert len(source.experts()) == 3
    assert source.load(REFERENCE).mtp is None


def test_a_config_that_names_a_head_does_not_make_one(built, folder, tmp_path):
    shutil.copy(folder / "config.json", models.save(built[0], tmp_path))
    result = planned(source := NativeSource(tmp_path))
    assert (result.source, result.mtp_refusal) == (source, "")


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("mtp.fc.weight", None),
        ("mtp.layers.0.mlp.experts.7.up_proj.weight", None),
        ("mtp.norm.weight", torch.zeros(61)),
        ("mtp.layers.0.self_attn.o_proj.weight", torch.zeros(60, 144, dtype=torch.int8)),
    ],
)
def test_a_head_that_cannot_be_read_is_left_out(folder, tmp_path, name, tensor):
    mtp.edit_tensors(shutil.copytree(folder, tmp_path / "m"), {name: tensor})
    assert_left_out(NativeSource(tmp_path / "m"), name)


def test_it_takes_no_memory_that_the_model_needs(folder):
    source = NativeSource(folder)
    model = requirements_of(source, 512)
    assert_left_out(source, "no room", expert_memory=model.experts.bytes_for(model.experts.count))
    assert_left_out(source, "--kv-memory", kv_memory=model.kv.bytes_for(4096), max_model_len=4096)
    assert_left_out(source, "shorten the context", kv_memory=model.kv.bytes_for(4096))
    (own,) = planned(source, speculate=AutoChoice.OFF).plan.budgets
    least = own.overhead + own.dense + model.kv.bytes_for(1) + model.experts.largest
    assert_left_out(source, "does not fit", memory=least, max_batch_tokens=512)
    assert_left_out(source, "CPU kernels", routers=["cpu", "cuda:0"])
    assert_left_out(source, "CPU kernels", kernels="triton")


def test_int4_leaves_it_in_int8_and_the_model_as_it_was(folder):
    source = NativeSource(folder, Format.INT4)

    def stored(layers):
        checkpoint, layers = open_quantized(source.checkpoint, layers, Format.INT4)
        return [
            (one.experts[0].up.values.format, checkpoint.read(one.experts[7].up.values)) for one in layers
        ]

    usual = stored(source.experts())
    *own, (format, _) = stored(wire.decode_layers(wire.encode_layers(source.with_mtp_head().experts())))
    assert format is Format.INT8
    np.testing.assert_equal(own, usual)
    np.testing.assert_equal(stored(source.experts()), usual)


def test_peers_that_differ_in_it_are_told_why(folder):
    sources = NativeSource(folder), NativeSource(folder).with_mtp_head()
    without, with_head = (wire.identity(2, one.checkpoint, one.settings_digest, None) for one in sources)
    assert "only the router has the MTP head" in wire.difference(with_head, without)
    assert "only the worker has the MTP head" in wire.difference(without, with_head)
    assert wire.difference(with_head, wire.adopted(with_head)) is None
