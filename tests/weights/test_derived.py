"""Derived copies: their checksums, and `expertd cache`."""

import gc
import json
import os
import random
import shutil
import time
from pathlib import Path

import pytest

from expertd.layers import conversion
from expertd.layers.reading.ranks import Files
from expertd.models.native import NativeSource
from expertd.runtime.errors import ExpertdError
from expertd.weights import derived, inventory
from expertd.weights.quantized_cache import open_quantized
from expertd_kernels import Format
from tests.support.layers import CASES
from tests.support.servers import Command


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return derived.root()


@pytest.fixture
def checked(monkeypatch):
    """The names of the files that have been read whole."""
    names, checksum = [], derived._checksum
    monkeypatch.setattr(derived, "_checksum", lambda path: names.append(path.name) or checksum(path))
    return names


def quantized(folder, format=Format.INT8):
    source = NativeSource(folder)
    return open_quantized(source.checkpoint, source.experts(), format)[0]


def flip_bits(path, count):
    """Among the weights. The file keeps its size and its time, as it does when a disk fails."""
    state, content = path.stat(), bytearray(path.read_bytes())
    for at in random.Random(0).sample(range(len(content) // 2, len(content)), count):
        content[at] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(state.st_atime_ns, state.st_mtime_ns))


def states():
    gc.collect()  # leases end with their checkpoints
    return {(copy.source and Path(copy.source).name, copy.state) for copy in inventory.copies()}


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize("kind", ["experts", "layers"])
def test_flipped_bits_are_noticed_and_the_copy_is_written_again(kind, count, tiny, caplog):
    def opened():
        if kind == "experts":
            return quantized(tiny).path
        return conversion.cached(Files.of(CASES["softmoe-basic"].files))

    assert opened() == opened()
    (file,) = opened().glob("*.safetensors")
    sound = file.read_bytes()
    assert "damaged" not in caplog.text
    flip_bits(file, count)
    assert opened() == file.parent and file.read_bytes() == sound
    assert caplog.text.count("is damaged, and will be written again") == 1


def test_a_damaged_copy_that_cannot_be_removed_is_not_served(tiny, monkeypatch):
    def refuse(folder, **options):
        if Path(folder) == file.parent:
            raise PermissionError(13, "Permission denied")
        remove(folder, **options)

    file, remove = quantized(tiny).shards[0].path, shutil.rmtree
    flip_bits(file, 20)
    monkeypatch.setattr(shutil, "rmtree", refuse)
    with pytest.raises(ExpertdError, match=r"cannot replace .*: Permission denied"):
        quantized(tiny)


def test_a_copy_is_read_whole_only_after_a_write_or_a_week(tiny, checked, monkeypatch):
    def reads_at(seconds):
        checked.clear()
        monkeypatch.setattr(derived.time, "time", lambda: now + seconds)
        quantized(tiny)
        return len(checked)

    file, now = quantized(tiny).shards[0].path, time.time()
    assert [reads_at(seconds) for seconds in (60, 61, 6 * 86400, 8 * 86400, 9 * 86400)] == [1, 0, 0, 1, 0]
    written = file.stat().st_ctime
    os.utime(file.with_name("checked"), (written, written))
    assert reads_at(60) == 1


@pytest.mark.parametrize("record", ["", "[]", '{"source": "x", "states": {}, "checksums": {"\\u0000": 1}}'])
def test_a_damaged_record_is_written_again(tiny, record):
    folder = quantized(tiny).path
    sound = derived.Provenance.read(folder)
    (folder / derived.RECORD).write_text(record)
    assert derived.Provenance.read(quantized(tiny).path) == sound


def test_a_copy_without_checksums_is_replaced_if_it_can_be_and_else_served(tiny, monkeypatch, caplog):
    held = quantized(tiny)
    record = held.path / derived.RECORD
    record.unlink()
    assert quantized(tiny).fingerprint == held.fingerprint and not record.exists()
    del held
    gc.collect()
    with monkeypatch.context() as read_only:  # permissions do not stop root
        read_only.setattr(os, "access", lambda *_: False)
        assert quantized(tiny).path == record.parent and not record.exists()
    assert caplog.text.count("has no checksums") == 2
    gc.collect()
    assert quantized(tiny).path == record.parent and record.exists()


def test_a_cache_that_cannot_be_written_is_named(tiny, root):
    root.touch()
    with pytest.raises(ExpertdError, match=r"cannot write .*XDG_CACHE_HOME moves it"):
        quantized(tiny)


def test_prune_removes_what_is_stale_or_left_over_and_then_all_that_is_not_in_use(tiny, tmp_path, root):
    names = "served", "idle", "changed", "gone", "old"
    copies = {name: quantized(shutil.copytree(tiny, tmp_path / name)) for name in names}
    held, idle = copies["served"], copies["idle"].path
    (copies["old"].path / derived.RECORD).unlink()
    copies.clear()
    for name in ("changed", "served"):
        os.utime(tmp_path / name / "model.safetensors", (0, 0))
    shutil.rmtree(tmp_path / "gone")
    idle.with_name(f"{idle.name}-killed.part").mkdir()
    with derived.building(idle.with_name(f"v1-{'0' * 16}"), lambda _: True):
        kept = {("served", "in use"), (None, "in use"), ("idle", "current")}
        stale = {("changed", "stale"), ("gone", "stale"), (None, "stale"), (None, "left over")}
        assert states() == kept | stale
        assert len(list(inventory.prune())) == 4 and states() == kept
    assert [copy.path for copy in inventory.prune(current=True)] == [idle]
    assert states() == {("served", "in use")} and held.shards[0].path.exists()
    del held
    gc.collect()
    assert len(list(inventory.prune())) == 1 and not list((root / "experts").iterdir())


def test_prune_leaves_all_that_it_did_not_write(tiny, tmp_path, root):
    mine, name = shutil.copytree(tiny, tmp_path / "mine"), f"{'a' * 16}-{'b' * 16}"
    family = quantized(mine).path.parent
    shutil.copytree(tiny, root / "layers/my-layers")
    (root / "layers" / name).symlink_to(mine)
    for path in (family / "notes.txt", root / "layers/my.lock", root / "layers" / f"{name}-x.part"):
        path.touch()
    gc.collect()
    (copy,) = inventory.copies()
    others = {path for path in tmp_path.rglob("*") if not path.is_relative_to(copy.path)}
    assert list(inventory.prune(current=True)) == [copy] and set(tmp_path.rglob("*")) == others


def test_the_commands_see_what_another_process_uses(tiny, root):
    def run(*arguments):
        with Command("cache", *arguments) as command:
            assert command.process.wait(60) == 0, command.output
            return command.output

    layers = conversion.cached(Files.of(CASES["softmoe-basic"].files))
    experts = quantized(tiny, Format.INT4).path
    gc.collect()
    size = sum(path.stat().st_size for path in experts.iterdir())
    first, second = json.loads(run("list", "--json"))
    assert list(first.values()) == [str(experts), "int4 experts", str(tiny), size, "current"]
    assert (second["path"], second["state"]) == (str(layers), "in use")
    assert run("list").splitlines()[0].split()[3:] == ["int4", "experts", str(tiny)]
    assert "Removed 1 copy" in run("prune", "--all") and layers.exists() and not experts.exists()
