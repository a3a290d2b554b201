"""Each reader takes a damaged file or refuses it in one line, with no traceback, hang or large allocation.

`FUZZ_SCALE=40 pytest -s` runs forty times as many cases and prints their counts. `FUZZ_SEED` draws others.
"""

import io
import json
import re
import shutil
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save
from torch.utils import serialization

from expertd.layers import conversion
from expertd.layers.reading.ranks import Files
from expertd.layers.settings import SettingOverrides
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import INDEX, has_weight_files
from expertd.weights.gguf.container import read_headers
from tests.support import damage, ggufs, models, quantised
from tests.support.damage import (
    SCALE,
    Trial,
    changes_of,
    compute,
    fuzz_gguf_metadata,
    label_of,
    plan,
    refusal,
    with_bytes_changed,
    with_value,
)
from tests.support.layers import CASES, DATA
from tests.support.servers import Command

pytestmark = pytest.mark.timeout(240 * SCALE)
SOFT = CASES["softmoe-basic"]
# A value that is sound in itself is refused by way of the tensor or the other field that it does not fit.
MISFIT = "implies|has no tensor|must be from 1 to|divide|do not fit|every layer dense|RoPE cannot rotate"


def convert(path):
    shutil.rmtree(output := path.with_name("converted"), ignore_errors=True)
    conversion.convert(Files.of([path]), output, SettingOverrides())


def fuzz_json(trial, path, read, count, *, within=(), misfit=MISFIT):
    """A reason must name a key that leads to the changed value."""
    sound = json.loads(text := path.read_text())
    read()
    changes = [change for change in changes_of(sound) if change[0][: len(within)] == within]
    for place, value in trial.sample(changes, count):
        path.write_text(json.dumps(with_value(sound, place, value)))
        naming = "|".join([misfit, *(re.escape(key) for key in place if isinstance(key, str))])
        trial.run(label_of(place, value), read, naming=None if value is damage.ABSENT else naming)
    path.write_text(text)


def fuzz_bytes(trial, path, read, count, end=None):
    sound = path.read_bytes()
    read()
    for number in range(count * SCALE):
        path.write_bytes(with_bytes_changed(trial.random, sound, end))
        trial.run(f"case {number}", read)
    path.write_bytes(sound)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def test_the_judge_knows_each_kind_of_fault(monkeypatch):
    def hidden_allocation():
        try:
            np.empty(damage.MAX_BYTES * 2, np.uint8)
        except MemoryError as error:
            raise ExpertdError("it is damaged") from error

    def refuse(reason):
        raise ExpertdError(reason)

    monkeypatch.setattr(damage, "MAX_CPU_SECONDS", 0.05)
    trial = Trial("judge")
    for read in (lambda: [][0], lambda: [0 for _ in iter(int, 1) if _], hidden_allocation):
        trial.run("fault", read)
    for reason in ("it is damaged: ", "two\nlines", "it is not valid", "size is not valid"):
        trial.run("reason", partial(refuse, reason), naming="size|damaged|two")
    assert trial.counts == {"faults": 6, "refused": 1}


def replaced(name, **changes):
    def change(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    return change


def with_a_list_as_dtype(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b'"F32"', b"[3,2]", 1))


BAD_FIELDS = {
    "num_hidden_layers in config.json must be at most 1024": replaced("config.json", num_hidden_layers=10**9),
    r"num_hidden_layers .* not 1000000000\.0": replaced("config.json", num_hidden_layers=1e9),
    "num_local_experts.* null": replaced("config.json", num_local_experts=None),
    "logits_scaling.* null": replaced("config.json", logits_scaling=None),
    "rms_norm_eps .* not nan": replaced("config.json", rms_norm_eps=float("nan")),
    "num_labels .* at most": replaced("config.json", num_labels=10**9),
    "eos_token_id": replaced("config.json", eos_token_id={"id": 0}),
    "eos_token_id in generation_config.json": replaced("generation_config.json", eos_token_id={"id": 0}),
    "damaged header, in the dtype of 'model.": with_a_list_as_dtype,
    "config.json is not valid JSON": lambda folder: (folder / "config.json").write_text("[" * 100_000),
}


@pytest.mark.parametrize("backend", ["auto", "transformers"])
@pytest.mark.parametrize("cause", BAD_FIELDS)
def test_one_line_names_a_bad_field(cause, backend, tiny, folder):
    plan(tiny, backend=backend)  # its imports are not part of the case
    BAD_FIELDS[cause](folder)
    assert re.search(cause, refusal(partial(plan, folder, backend=backend)))


def test_a_field_that_the_model_does_not_use_may_be_anything(tiny, folder):
    replaced("config.json", moe_intermediate_size=None, kv_lora_rank="x", best_loss=float("nan"))(folder)
    replaced("generation_config.json", eos_token_id=[-1, models.END])(folder)
    assert plan(folder).spec == plan(tiny).spec


@pytest.mark.slow
def test_a_dry_run_prints_that_line(folder):
    replaced("config.json", num_hidden_layers=10**9)(folder)
    with Command("serve", folder, "--dry-run") as command:
        assert (
            command.failure()
            == "error: num_hidden_layers in config.json must be at most 1024, not 1000000000\n"
        )


@pytest.mark.parametrize("family", models.FAMILIES)
def test_a_native_familys_config(family, tmp_path):
    def read():
        plan(tmp_path, has_weights=False, backend="native")
        if plan(tmp_path, backend="native").spec != sound:
            compute(tmp_path)

    sound = plan(models.save(models.build(family), tmp_path)).spec
    compute(tmp_path)
    with Trial(f"config of {family}") as trial:
        fuzz_json(trial, tmp_path / "config.json", read, 10)


def test_a_config_through_transformers(folder):
    with Trial("config through transformers") as trial:
        fuzz_json(trial, folder / "config.json", partial(plan, folder, backend="transformers"), 12)


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json", "config.json"])
def test_the_files_that_name_end_tokens(name, folder):
    added = {"1": {"content": models.SPECIAL[0], "special": True}}
    models.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    with Trial(name) as trial:
        fuzz_json(trial, folder / name, partial(plan, folder), 20)
        fuzz_bytes(trial, folder / name, partial(plan, folder, backend="native"), 10)


@pytest.mark.parametrize("layout", quantised.LAYOUTS if SCALE > 1 else ["gptq", "kimi-compressed-w4a16"])
def test_a_quantisation_config(layout, tmp_path):
    def read():
        plan(packed, has_weights=False)
        plan(packed)

    packed, _ = quantised.save_layout(layout, tmp_path)
    path = next(path for name in ("hf_quant_config.json", "config.json") if (path := packed / name).exists())
    within = next(
        place for place in damage.places_in(json.loads(path.read_text())) if "quant" in str(place[-1])
    )
    with Trial(f"quantisation config of {layout}") as trial:
        fuzz_json(
            trial, path, read, 12, within=within, misfit=f"{MISFIT}|cannot serve|that the config declares"
        )


def test_a_safetensors_header(folder):
    def read():
        assert plan(folder).checkpoint.fingerprint

    content = (path := folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    with Trial("safetensors header") as trial:
        fuzz_bytes(trial, path, read, 50, end)
        for place, value in trial.sample(changes_of(header), 50):
            text = json.dumps(with_value(header, place, value)).encode()
            path.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
            trial.run(label_of(place, value), read)


def test_an_index(folder):
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": {"a": "part.safetensors"}}))
    with Trial("index") as trial:
        read = lambda: plan(folder, has_weights=has_weight_files(folder))  # noqa: E731
        fuzz_json(trial, folder / INDEX, read, 40, misfit="cannot read")
        fuzz_bytes(trial, folder / INDEX, read, 10)


@pytest.mark.parametrize("name", ["expertd.json", INDEX, "layer-00000.safetensors"])
def test_a_converted_folder(name, tmp_path):
    folder = shutil.copytree(DATA.parent / "converted-v1", tmp_path / "layers")
    with Trial(f"converted {name}") as trial:
        fuzz_bytes(trial, folder / name, partial(plan, folder), 40, 700)
        if name.endswith(".json"):
            fuzz_json(trial, folder / name, partial(plan, folder), 40, misfit=f"{MISFIT}|cannot read")


def saved(state, **options):
    torch.save(state, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def members_of(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def as_module(state):
    """Modules within modules, as a whole saved model has them."""
    root = torch.nn.Module()
    for name, values in state.items():
        module, (*parents, last) = root, name.split(".")
        for parent in parents:
            module = module._modules.setdefault(parent, torch.nn.Module())
        module.register_parameter(last, torch.nn.Parameter(values))
    return root


def as_npz(state):
    np.savez(buffer := io.BytesIO(), **{name: values.numpy() for name, values in state.items()})
    return buffer.getvalue()


# How each is saved, and the members of its archive that say what it holds.
LAYER_FILES = {
    "torch": (saved, "data.pkl"),
    "module": (lambda state: saved(as_module(state), pickle_protocol=5), "data.pkl"),
    "legacy": (partial(saved, _use_new_zipfile_serialization=False), None),
    "npz": (as_npz, ".npy"),
    "safetensors": (save, None),
}


@pytest.mark.parametrize("kind", LAYER_FILES)
def test_a_layers_file(kind, tmp_path):
    (write, ending), path = LAYER_FILES[kind], tmp_path / "layer.pt"
    path.write_bytes(content := write(SOFT.state()))
    with Trial(f"{kind} file") as trial:
        fuzz_bytes(trial, path, partial(convert, path), 40, None if ending else 3000)
        members = members_of(content) if ending else {}
        for number in range(60 * SCALE if ending else 0):  # with checksums that match the damage
            name = trial.random.choice([name for name in members if name.endswith(ending)])
            changed = with_bytes_changed(trial.random, members[name], 128 if kind == "npz" else None)
            trial.run(f"member {number}", partial(convert, write_zip(path, members | {name: changed})))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_binput_that_became_a_long_binput_is_refused_cheaply(zipped, tmp_path):
    def changed(pickled, start=0):
        at = pickled.index(b"q\x00", start)  # the next three bytes join its index
        return pickled[:at] + b"r" + pickled[at + 1 :]

    path, content = tmp_path / "layer.pt", saved(SOFT.state(), _use_new_zipfile_serialization=zipped)
    if zipped:
        members = members_of(content)
        write_zip(path, members | {"archive/data.pkl": changed(members["archive/data.pkl"])})
    else:
        path.write_bytes(changed(content))
    assert re.search(r"layer.pt is damaged .* a memo index of \d{8,}", refusal(partial(convert, path)))


@pytest.mark.parametrize("member", ["archive/data.pkl", "archive/data/3"])
def test_a_bad_crc_is_named_and_nothing_is_converted(member, tmp_path):
    path, content = tmp_path / "layer.pt", bytearray(saved(SOFT.state()))
    content[content.index(members_of(content)[member]) + 8] ^= 1
    path.write_bytes(content)
    assert f"{member} does not match its CRC" in refusal(partial(convert, path))
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_that_torch_saved_without_crcs_is_read(tmp_path):
    with serialization.config.patch({"save.compute_crc32": False}):
        torch.save(SOFT.state(), path := tmp_path / "layer.pt")
    assert zipfile.ZipFile(path).testzip() and refusal(partial(convert, path)) is None


def test_repeated_values_and_a_module_within_itself_cost_nothing(tmp_path):
    module, path = as_module(SOFT.state()), tmp_path / "layer.pt"
    module._modules |= {"first": module, "second": module}
    torch.save(module, path)
    assert refusal(partial(convert, path)) is None
    gate = {"experts.weight": torch.ones(1).expand(2, 1 << 15, 1 << 15)}
    torch.save(gate | {"output_experts.weight": torch.ones(2, 1, 1 << 15)}, path)
    assert "experts.weight is missing" in refusal(partial(convert, path))


@pytest.mark.parametrize("tokenizer", ["gpt2", "llama"])
def test_a_gguf_file(tokenizer, tmp_path):
    (metadata, tensors), path = ggufs.granite(width=32), tmp_path / "m.gguf"
    own = {"model": tokenizer, "add_bos_token": True, "add_space_prefix": False, "bos_token_id": 1}
    own["scores"] = [0.0] * len(metadata["tokenizer.ggml.tokens"])
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    metadata |= {"general.alignment": 32, "split.no": 0, "split.count": 1, "general.type": "model"}
    with Trial(f"GGUF with a {tokenizer} vocabulary") as trial:
        start = min(
            entry.offset for entry in read_headers(ggufs.write(path, metadata, tensors)).tensors.values()
        )
        fuzz_bytes(trial, path, partial(plan, path), 60, start)
        fuzz_gguf_metadata(trial, path, (metadata, tensors), 50)
