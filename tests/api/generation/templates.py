"""The families' real chat templates, each over a vocabulary of bytes and its own control tokens."""

import functools
import json
import re
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import try_to_load_from_cache

from expertd.api.generation.conversation import Conversation, tool_call
from expertd.api.generation.tokenizer import Tokenizer
from expertd.api.router_client import ServedModel
from expertd.weights import hub
from expertd_protos import model_pb2
from tests.support.ggufs import LLAMA_CPP

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QWEN, QWEN_3_5, GPT_OSS = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b"
NEMO, MINISTRAL = "mistralai-Mistral-Nemo-Instruct-2407", "mistralai-Ministral-3-14B-Reasoning-2512"
DEEPSEEK_V3 = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"  # it has V3's rule for null content
_KIMI = ("moonshotai-Kimi-K2", "Kimi-K2-Instruct", "Kimi-K2-Thinking")
# llama.cpp has none for Mixtral, OLMoE, Qwen 2 MoE, Qwen3-Next and Qwen 4, so their nearest kin stand in.
BY_FAMILY = {
    "granitemoe": (GRANITE, "ibm-granite-granite-3.3-2B-Instruct"),
    "granitemoehybrid": ("ibm-granite-granite-4.0", "ibm-granite-granite-4.1"),
    "mixtral": (NEMO, MINISTRAL, "Mistral-Small-3.2-24B-Instruct-2506"),
    "olmoe": ("microsoft-Phi-3.5-mini-instruct",),
    "qwen2_moe": ("Qwen-Qwen2.5-7B-Instruct",),
    "qwen3_moe": (QWEN, "Qwen3-Coder"),
    "qwen3_next": (QWEN,),
    "qwen3_5_moe": (QWEN_3_5,),
    "qwen4_exp": (QWEN_3_5,),
    "glm4_moe": ("GLM-4.6",),
    "glm4_moe_lite": ("GLM-4.7-Flash",),
    "gpt_oss": (GPT_OSS,),
    "deepseek_v3": (DEEPSEEK_V3, "deepseek-ai-DeepSeek-V3.1", "deepseek-ai-DeepSeek-V3.2"),
    "kimi_k2": _KIMI,
    "kimi_k25": _KIMI,
    "minimax_m2": ("MiniMax-M2",),
    "gemma4": ("google-gemma-4-31B-it", "google-gemma-4-31B-it-interleaved"),
    "nemotron_h": ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",),
}
REAL = sorted({name for names in BY_FAMILY.values() for name in names})
_CONTROL = re.compile(
    r"<[|\uff5c][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|tool_response)>|\]~!?b[\[\]]|\[e~\["
)


def serve(template, core=None):
    if not core:
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        core = tokenizers.Tokenizer(tokenizers.models.BPE({one: id for id, one in enumerate(alphabet)}, []))
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = tokenizers.decoders.ByteLevel()
        core.add_tokens(sorted(set(_CONTROL.findall(template))))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    files = {"tokenizer.json": core.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}
    return served(files, template)


def served(files, template=None):
    context = 1 << 16
    return ServedModel(model_pb2.Model(max_model_len=context), Tokenizer(files, context, template), ["m"], {})


@functools.cache
def real(name):
    if name == GRANITE:
        if not isinstance(file := try_to_load_from_cache(GRANITE, "tokenizer.json"), str):
            pytest.skip(f"needs {GRANITE} in the hub's cache")
        return served(hub.read_tokenizer_files(Path(file).parent))
    path = LLAMA_CPP / f"models/templates/{name}.jinja"
    if not path.exists():
        pytest.skip("needs llama.cpp's templates: run `make llama-cpp`")
    return serve(path.read_text())


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(content="", arguments='{"city": "Oslo"}', **more):
    return say("assistant", content, tool_calls=[tool_call("call_1", "weather", arguments)], **more)


def result(content):
    return say("tool", content, tool_call_id="call_1")


def decode(model, tokens):
    return b"".join(map(model.tokenizer.piece, tokens)).decode()


def prompt_text(model, messages, **options):
    return decode(model, Conversation(messages, **options).prompt(model).tokens)
