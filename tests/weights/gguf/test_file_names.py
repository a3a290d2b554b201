"""Choosing a model among the files of a repository, named as published ones are."""

import pytest

from expertd.runtime.errors import ExpertdError
from expertd.weights.gguf.file_names import choose, part_names, quant_of

FILES = [
    "README.md",
    "imatrix_unsloth.gguf",
    "mmproj-F16.gguf",
    "mtp-Qwen3-30B-A3B-Q8_0.gguf",
    "BF16/Qwen3-30B-A3B-BF16-00002-of-00002.gguf",
    "BF16/Qwen3-30B-A3B-BF16-00001-of-00002.gguf",
    "Qwen3-30B-A3B-IQ4_XS.gguf",
    "Qwen3-30B-A3B-Q2_K.gguf",
    "Qwen3-30B-A3B-Q2_K_L.gguf",
    "Qwen3-30B-A3B-Q4_K_M.gguf",
    "Qwen3-30B-A3B-Q8_0.gguf",
    "Qwen3-30B-A3B-UD-Q4_K_XL.gguf",
]


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("mixtral-8x7b-v0.1.Q5_K_M.gguf", "Q5_K_M"),
        ("gpt-oss-20b-mxfp4.gguf", "MXFP4"),
        ("GLM-4.5-Air-MXFP4_MOE-00001-of-00003.gguf", "MXFP4_MOE"),
        ("OLMoE.i1-IQ2_XXS.gguf", "IQ2_XXS"),
        ("qwen1_5-moe_q4_0.gguf", "Q4_0"),
        ("UD-TQ1_0/model.gguf", "UD-TQ1_0"),
        ("Qwen3-30B-A3B.gguf", ""),
    ],
)
def test_a_name_gives_its_quant(name, quant):
    assert quant_of(name) == quant


@pytest.mark.parametrize(
    ("wanted", "ending"),
    [
        ("q2_k", "B-Q2_K.gguf"),
        ("Q8_0", "B-Q8_0.gguf"),
        ("bf16", "BF16-00001-of-00002.gguf"),
        ("ud-q4_k_xl", "UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "UD-Q4_K_XL.gguf"),
        ("Qwen3-30B-A3B-BF16-00002-of-00002.gguf", "BF16-00001-of-00002.gguf"),
    ],
)
def test_a_quant_or_a_file_names_one_model_in_silence(wanted, ending, capsys):
    assert choose("repo", FILES, wanted).endswith(ending)
    assert not capsys.readouterr().err


def test_the_default_is_the_nearest_to_four_bits_and_is_announced(capsys):
    files, order = list(FILES), []
    for _ in range(6):
        chosen = choose("repo", files, "")
        assert f"Using {chosen}; repo:QUANT chooses among" in capsys.readouterr().err
        files, order = [name for name in files if name not in part_names(chosen)], [*order, quant_of(chosen)]
    assert order == ["Q4_K_M", "UD-Q4_K_XL", "IQ4_XS", "Q8_0", "BF16", "Q2_K"]


def test_a_model_may_be_named_after_its_importance_matrix():
    assert choose("repo", ["NEO-Imatrix-Q4_0.gguf", "NEO-imatrix.gguf"], "") == "NEO-Imatrix-Q4_0.gguf"


@pytest.mark.parametrize(
    ("files", "wanted", "message"),
    [
        (FILES, "F16", "repo has no F16; it has BF16, IQ4_XS, Q2_K, Q2_K_L, Q4_K_M, Q8_0, UD-Q4_K_XL$"),
        (["a-Q4_0.gguf", "b-Q4_0.gguf"], "", "give repo:FILE, one of a-Q4_0.gguf, b-Q4_0.gguf"),
        (FILES[:4], "Q8_0", "repo has no GGUF model"),
    ],
)
def test_no_match_and_several_matches_list_the_choices(files, wanted, message):
    with pytest.raises(ExpertdError, match=message):
        choose("repo", files, wanted)
