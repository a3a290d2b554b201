"""Files as training runs leave them."""

import argparse
import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soft_moe_pytorch
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from expertd.config.groups import ModelConfig
from expertd.layers import conversion
from expertd.layers.reading.ranks import Files, matching
from expertd.layers.settings import SettingOverrides
from expertd.models.locate import locate
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint
from tests.support.layers import CASES, DATA, Local, distance
from tests.support.servers import Command

SOFT, TUTEL = CASES["softmoe-basic"], CASES["tutel-2rank"]


class Config(dict):
    """Like yacs' CfgNode."""

    class Nested:
        pass


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def whole_module(state):
    module = soft_moe_pytorch.SoftMoE(32, seq_len=12, num_experts=4, expert_mult=2)
    module.load_state_dict(state)
    return module


def training_save(state, path, **options):
    module = whole_module(state)
    optimizer = torch.optim.Adam(module.parameters())
    module(SOFT.io["input"]).sum().backward()
    optimizer.step()
    config = Config(model=Config(width=32), path=Path("data"), dtype=torch.bfloat16, tags={"a"})
    config.frozen, config.nested, config.optimizer = True, Config.Nested(), optimizer
    config.norms = {key: values.norm() for key, values in state.items()}
    extras = {
        "args": argparse.Namespace(lr=np.float64(0.1), shape=np.arange(3)),
        "trap": Trap(path.parent / "ran"),
    }
    torch.save(
        {"optimizer": optimizer.state_dict(), "config": config, **extras, "state_dict": state},
        path,
        **options,
    )


def rezipped(state, path):
    torch.save(state, path.with_suffix(".plain"))
    with (
        zipfile.ZipFile(path.with_suffix(".plain")) as plain,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))


def as_numpy(state, path):
    with path.open("wb") as file:
        np.savez_compressed(
            file, config=np.array({"a": 1}), **{k: v.double().numpy() for k, v in state.items()}
        )


WRITERS = {
    "safetensors": save_file,
    "numpy": as_numpy,
    "training": training_save,
    "training, protocol 5": lambda state, path: training_save(state, path, pickle_protocol=5),
    "training, old format": lambda state, path: training_save(
        state, path, _use_new_zipfile_serialization=False
    ),
    "module": lambda state, path: torch.save(whole_module(state), path),
    "parameters": lambda state, path: torch.save(
        [{"net": dict(whole_module(state).named_parameters())}], path
    ),
    "strided": lambda state, path: torch.save(
        {k: torch.stack([v, v], -1)[..., 1] for k, v in state.items()}, path
    ),
    "old keys": lambda state, path: torch.save(
        {k.replace("experts.experts", "experts"): v for k, v in state.items()}, path
    ),
    "compressed": rezipped,
}


@pytest.mark.parametrize("form", WRITERS)
def test_a_file_is_told_by_its_content_and_runs_no_code(form, tmp_path):
    WRITERS[form](SOFT.state(), tmp_path / "weights.bin")
    layers = Local([tmp_path / "weights.bin"])
    assert list(layers.layers) == ["layer"] and distance(layers(SOFT.io["input"]), SOFT.io["output"]) <= 1e-4
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["tutel-2rank-split-expert", "softmoe-geglu-layernorm-mask", "stmoe-block"])
def test_half_precision_weights_keep_their_values(name, dtype, tmp_path):
    case, outputs = CASES[name], []
    for kind in (dtype, torch.float32):
        files = [tmp_path / f"{kind}-{file.name}" for file in case.files]
        for rank, file in enumerate(files):
            torch.save({key: values.to(dtype).to(kind) for key, values in case.state(rank).items()}, file)
        outputs.append(Local(files, *case.settings)(case.io["input"], **case.extras))
    assert outputs[0].equal(outputs[1])


def test_every_layer_of_a_file_is_found_and_set_on_its_own(tmp_path):
    scatter, vmoe = CASES["scattermoe-mlp"], CASES["vmoe-soft"]
    prefixed = {f"blocks.{n}.{key}": values for n in (10, 2) for key, values in scatter.state().items()}
    prefixed |= {f"Encoder/Moe/{key}": torch.tensor(values) for key, values in np.load(vmoe.files[0]).items()}
    torch.save(
        {"ema": {f"blocks.2.{k}": v for k, v in SOFT.state().items()}, "net": prefixed}, tmp_path / "all.pt"
    )
    settings = "blocks.1?:activation=relu", "blocks.2.activation=GELU", "group-size=12"
    layers = Local([tmp_path / "all.pt"], *settings)
    assert list(layers.layers) == ["Encoder/Moe", "blocks.2", "blocks.10", "ema.blocks.2"]
    errors = [
        distance(layers(scatter.io["input"], n, **scatter.extras), scatter.io["output"])
        for n in ("blocks.2", "blocks.10")
    ]
    assert errors[0] <= 1e-4 < errors[1]
    assert distance(layers(vmoe.io["input"], "Encoder/Moe"), vmoe.io["output"]) <= 5e-3


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_layer_is_named_by_its_prefix(case):
    manifest = json.loads((conversion.cached(Files.of(case.files)) / "expertd.json").read_text())
    assert [layer["name"] for layer in manifest["layers"]] == [case.about["prefix"][:-1] or "layer"]


def test_shards_are_merged_and_only_tutels_names_count_as_ranks(tmp_path):
    items = list(SOFT.state().items())
    for number in (1, 2):
        save_file(dict(items[number - 1 :: 2]), tmp_path / f"model-0000{number}-of-00002.safetensors")
    shutil.copy(SOFT.files[0], tmp_path / "epoch-3-of-10.pt")
    for pattern in ("*.safetensors", "*.pt"):
        assert distance(Local(matching(str(tmp_path / pattern)))(SOFT.io["input"]), SOFT.io["output"]) <= 1e-4
    for rank, file in enumerate(CASES["tutel-2rank-llama"].files):
        shutil.copy(file, tmp_path / f"rank{rank}.bin")
    with pytest.raises(ExpertdError, match="rank 1 of 2 is missing"):
        Local([tmp_path / "rank0.bin"])


def twelve_ranks():
    """The state of each, and of the same layer on one rank."""
    generator = torch.manual_seed(0)
    shapes = {"batched_fc1_w": (12, 8, 4), "batched_fc2_w": (12, 8, 4), "batched_fc1_bias": (12, 1, 8)}
    experts = {f"experts.{key}": torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    gate = {"gates.0.wg.weight": torch.randn(12, 4, generator=generator)}
    return (
        [{key: values[n : n + 1] for key, values in experts.items()} for n in range(12)],
        gate,
        experts | gate,
    )


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("rank-{}-of-12.pt", "rank-*.pt"),
        ("e5-{}.ckpt", "e5-*.ckpt"),
        ("gpu{}/last.pt", "gpu*/last.pt"),
        ("swin_22k.pth.rank{}", "swin_22k.pth"),
        ("swin_22k.pth.rank{}", "swin_22k.pth.*"),
        ("swin_22k.pth.rank{}", "swin_22k.pth.rank0"),
        ("swin_22k.pth.rank{}", "swin_22k.pth.master"),
    ],
)
def test_ranks_are_merged_in_numeric_order(name, asked, tmp_path):
    ranks, gate, whole = twelve_ranks()
    torch.save(whole, tmp_path / "whole.bin")
    torch.save({"model": gate}, tmp_path / "swin_22k.pth.master")
    for rank, state in enumerate(ranks):
        (tmp_path / name.format(rank)).parent.mkdir(exist_ok=True)
        torch.save({"model": state if "swin" in name else state | gate}, tmp_path / name.format(rank))
    x = torch.randn(60, 4, generator=torch.manual_seed(1))
    settings = "activation=gelu", "capacity_factor=1.25", "batch_prioritized_routing=true"
    assert Local(matching(str(tmp_path / asked)), preset="swin-moe")(x).equal(
        Local([tmp_path / "whole.bin"], *settings)(x)
    )


@pytest.mark.parametrize(
    ("case", "copies", "cause"),
    [
        ("tutel-2rank-llama", {"rank-0-of-2.pt": 0}, "rank 1 of 2 is missing"),
        ("tutel-4rank-split-experts", {"rank0": 0, "rank1": 1, "rank3": 3}, "rank 2 of 4 is missing"),
        ("tutel-4rank-split-experts", {"rank0": 0, "rank1": 1}, "a rank is missing"),
        ("tutel-2rank-llama", {"ckpt_rank1.pt": 1}, "rank 0 of 2 is missing"),
        ("tutel-2rank", {"alone.pt": 0}, "a rank is missing"),
        ("tutel-2rank-split-expert", {"alone.pt": 0}, "a rank is missing"),
        ("tutel-2rank", {"rank-0.pt": 0, "rank-1.pt": 1, "rank-1 copy.pt": 1}, "rank 1 is there twice"),
        ("tutel-2rank", {"rank-0.pt": 0, "rank-1.pt": 0}, "the same in ranks 0 and 1"),
        ("tutel-2rank", {"rank-0-of-2.pt": 0, "rank-1-of-4.pt": 1}, "runs of 2 and 4 ranks"),
        ("tutel-2rank", {"a.pt": 0, "b.pt": 1}, "cannot tell the ranks"),
        ("softmoe-basic", {"0.pt": 0, "1.pt": 0}, "only Tutel's"),
    ],
)
def test_a_missing_or_doubled_rank_is_an_error(case, copies, cause, tmp_path):
    for name, rank in copies.items():
        shutil.copy(CASES[case].files[rank], tmp_path / name)
    with pytest.raises(ExpertdError, match=cause):
        locate(ModelConfig(model=str(tmp_path / "*")))


def test_identical_experts_get_a_warning_at_every_start(tmp_path, caplog):
    ranks, gate, _ = twelve_ranks()
    for rank in range(12):
        torch.save(ranks[0] | gate, tmp_path / f"rank{rank}.pt")
    for _ in range(2):
        caplog.clear()
        Local(matching(str(tmp_path / "*.pt")), "activation=relu")
        assert caplog.text.count("all experts of layer are identical") == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a torch, safetensors or NumPy"),
        (pickle.dumps({"a": 1}), "not a torch, safetensors or NumPy"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (SOFT.files[0].read_bytes()[:5000], "damaged or cut short"),
        ({"weight": torch.ones(2)}, "holds no layer"),
        ({"experts.experts.3.3.bias": None}, r"experts.experts.3.3.bias is missing"),
        ({"norm.gamma": torch.ones(5)}, r"norm.gamma has shape \[5\]"),
        ({"slot_embeds": torch.ones(3, 3, 32)}, "one too many"),
        ({"norm.gamma": torch.ones(32, dtype=torch.int8)}, "not floating-point"),
        ({"norm.gamma": torch.full([32], torch.nan)}, "not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_a_message_and_leaves_nothing_behind(content, cause, tmp_path):
    if isinstance(content, bytes):
        (tmp_path / "bad.pt").write_bytes(content)
    else:
        torch.save(content if "weight" in content else SOFT.state() | content, tmp_path / "bad.pt")
    with pytest.raises(ExpertdError, match=cause):
        conversion.convert(Files.of([tmp_path / "bad.pt"]), tmp_path / "out", SettingOverrides())
    assert [path.name for path in tmp_path.iterdir()] == ["bad.pt"]


@pytest.mark.parametrize(
    ("case", "settings", "cause"),
    [
        ("tutel-2rank", [], r"blocks.1.mlp \(tutel\) needs --set activation="),
        ("scattermoe-mlp", [], "needs --set activation="),
        ("vmoe-soft", [], "needs --set group_size="),
        ("tutel-2rank", ["topk=2"], "did you mean top_k"),
        ("tutel-2rank", ["top_k=two"], "top_k must be a whole number"),
        ("tutel-2rank", ["capacity_factor=nan"], "capacity_factor must be a number"),
        ("tutel-2rank", ["activation"], "is not NAME=VALUE"),
        ("tutel-2rank", ["activation=relu", "gate_index=1"], "has 1 gates"),
        ("tutel-2rank", ["blocks.2.mlp:top_k=2"], "no layer named blocks.2.mlp"),
        ("softmoe-basic", ["top_k=2"], "no layer has the setting top_k"),
    ],
)
def test_a_bad_or_absent_setting_is_named(case, settings, cause):
    with pytest.raises(ExpertdError, match=cause):
        Local(CASES[case].files, *settings)


def test_a_changed_file_is_converted_anew_and_a_copy_in_use_stays(tmp_path):
    path, state = tmp_path / "last.pt", SOFT.state()
    torch.save(state, path)
    first = locate(ModelConfig(model=str(path)))
    (abandoned := first.with_name(f"{first.name}-x.part")).mkdir()
    torch.save(state | {"norm.gamma": 2 * state["norm.gamma"]}, path)
    assert Checkpoint(locate(ModelConfig(model=str(path)))).fingerprint != Checkpoint(first).fingerprint
    assert not abandoned.exists()


def test_convert_writes_the_folder_that_version_1_did(tmp_path):
    arguments = TUTEL.folder / "rank-*.pt", tmp_path / "out", *(f"--set={one}" for one in TUTEL.settings)
    with Command("convert", *arguments) as command:
        assert command.process.wait(60) == 0 and "assuming normalize_gate=true" in command.output
    stored = DATA.parent / "converted-v1"
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == {
        path.name: path.read_bytes() for path in stored.iterdir()
    }
    with safe_open(stored / "layer-00000.safetensors", "pt") as file:
        assert file.get_tensor("blocks.1.mlp/experts/up")[3:].equal(
            TUTEL.state(1)["blocks.1.mlp.experts.batched_fc1_w"]
        )
    with Command("convert", *arguments) as command:
        assert "exists already" in command.failure()

    (entry,) = conversion.settled(stored, SettingOverrides.parse(["top_k=1"], None))
    assert (entry.settings["top_k"], entry.settings["activation"]) == (1, "relu")
    manifest = tmp_path / "out/expertd.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ExpertdError, match="format version 2; this expertd reads 1"):
        conversion.settled(tmp_path / "out", SettingOverrides())
