"""The header parser against the `gguf` package's reader."""

import io

import gguf
import numpy as np
import pytest

from expertd.runtime.errors import ExpertdError
from expertd.weights.gguf.header import TYPES, read_header
from tests.support import ggufs
from tests.support.encodings import GGUF, random_blocks


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    """Every type of value and of tensor, at an unusual alignment."""
    path, rng = tmp_path_factory.mktemp("header") / "all.gguf", np.random.default_rng(0)
    writer, kinds = gguf.GGUFWriter(path, "llama"), gguf.GGUFValueType
    writer.add_custom_alignment(128)
    for kind in sorted(set(kinds) - {kinds.ARRAY}):
        values = {kinds.STRING: ["語 a", ""], kinds.BOOL: [True, False]}.get(kind, [100, 3])
        values = [-values[0], values[1]] if kind.name.startswith(("INT", "FLOAT")) else values
        writer.add_key_value(f"one.{kind.name}", values[0], kind)
        writer.add_key_value(f"tokenizer.{kind.name}", values, kinds.ARRAY, kind)
    for format in GGUF:
        blocks = random_blocks(rng, 6, 256, format).reshape(2, 3, -1)
        writer.add_tensor(format.value, blocks, raw_dtype=gguf.GGMLQuantizationType[format.traits.gguf])
    writer.add_tensor("vector", np.ones(7, np.float32))
    writer.add_tensor("half", np.ones((3, 5), np.float16))
    writer.add_tensor("brain", np.ones((3, 10), np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_it_finds_what_the_gguf_package_finds(every_kind):
    with every_kind.open("rb") as stream:
        metadata, tensors = read_header(stream, "all", vocabulary=True)
    assert metadata == ggufs.read(every_kind)[0]
    assert tensors == {
        one.name: (0, one.data_offset, one.n_bytes, one.tensor_type.name, tuple(one.shape[::-1]))
        for one in gguf.GGUFReader(every_kind).tensors
    }
    assert {entry.dtype for entry in tensors.values()} == TYPES.keys()


def test_the_vocabulary_is_kept_only_if_it_is_asked_for(every_kind):
    content = every_kind.read_bytes()
    light, whole = (read_header(io.BytesIO(content), "all", vocabulary=asked) for asked in (False, True))
    assert light.tensors == whole.tensors
    assert light.metadata == {key: one for key, one in whole.metadata.items() if "tokenizer" not in key}


def test_a_header_that_is_cut_anywhere_is_called_truncated(every_kind):
    content = every_kind.read_bytes()
    read_header(stream := io.BytesIO(content), "all")
    for size in range(stream.tell()):
        with pytest.raises(ExpertdError, match="all is truncated"):
            read_header(io.BytesIO(content[:size]), "all")
