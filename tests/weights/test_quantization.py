"""FP8 and MXFP4 checkpoints."""

import numpy as np
import pytest
import transformers

from expertd.planner.plan import WorkerLimits
from expertd.weights.experts import slot_bytes
from tests.support import models, quantised
from tests.support.engines import Parts, implied_requirements

TOKENS = models.random_tokens(0, 40)
FP8_VALUES, FP8_SCALES = 3 * 60 * 29, 2 * 4 * 4 + 8 * 2  # in blocks of 8 by 16
MXFP4_EXPERT = 3 * 64 * 96 * 17 // 32 + 4 * (2 * 96 + 64)  # 17 bytes for 32 values, and float32 biases


@pytest.mark.parametrize(
    ("family", "expert"),
    [
        ("qwen3_moe", FP8_VALUES + 2 * FP8_SCALES),
        ("deepseek_v3", FP8_VALUES + 4 * FP8_SCALES),
        ("gpt_oss", MXFP4_EXPERT),
    ],
)
def test_they_match_transformers_dequantisation_at_their_stored_size_and_offloaded(family, expert, tmp_path):
    packed, decoded = quantised.save(family, tmp_path)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(decoded, experts_implementation="eager")
    parts = Parts(packed)
    logits, stats = parts.logits(TOKENS), parts.workers[0].stats()
    np.testing.assert_allclose(
        logits, models.oracle_logits(oracle.requires_grad_(False), TOKENS), rtol=0, atol=1e-4
    )
    assert (stats.resident_experts, stats.resident_bytes) == (16, 16 * expert)
    assert implied_requirements(packed).slot == slot_bytes(parts.layers)

    offloaded = Parts(packed, workers=2, limits=WorkerLimits(expert_memory=3 * expert))
    assert (offloaded.logits(TOKENS) == logits).all() and offloaded.workers[0].stats().misses
