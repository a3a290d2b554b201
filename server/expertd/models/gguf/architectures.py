"""Turns a GGUF file's metadata back into the config that transformers has for the model."""

from collections.abc import Callable
from typing import Any, NamedTuple

from expertd.models.families import FAMILIES
from expertd.runtime.errors import ExpertdError
from expertd.weights.gguf.header import GgufHeader

Config = dict[str, Any]
_REQUIRED = object()
_SIGMOID_GATING = 2
_NOT_MODELS = {
    "adapter": "a LoRA adapter; merge it into its model with llama-export-lora",
    "mmproj": "a vision projector (mmproj); give the model's own file",
    "clip": "a vision projector (mmproj); give the model's own file",
    "imatrix": "an importance matrix; give the model's own file",
}


class Hyperparameters:
    """The keys under a file's architecture, and what its tensors add to them."""

    def __init__(self, header: GgufHeader, name: str) -> None:
        self.name, self._metadata, self._tensors = name, header.metadata, header.tensors
        self.architecture = str(header.metadata.get("general.architecture"))

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self._metadata.get(f"{self.architecture}.{key}", default)
        if value is _REQUIRED:
            raise ExpertdError(f"{self.name} has no {self.architecture}.{key} in its metadata")
        if isinstance(value, list):
            raise ExpertdError(f"cannot serve {self.name}, whose {key} differs from layer to layer")
        if isinstance(value, str) != isinstance(default, str):
            raise ExpertdError(f"{self.name} has {value!r} for its {key}; convert the model again")
        return value

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self._tensors)

    def rows(self, *endings: str) -> int:
        """Those of the first matrix with one of these names, or of each in a stack."""
        for name, entry in self._tensors.items():
            if name.endswith(endings) and len(entry.shape) > 1:
                return entry.shape[-2]
        raise ExpertdError(f"{self.name} has no tensor {endings[0]}")

    @property
    def head_dim(self) -> int:
        usual = self.get("embedding_length") // (self.get("attention.head_count") or 1)
        if not (size := int(self.get("attention.key_length", usual))):
            raise ExpertdError(f"{self.name} has attention heads of no size; convert the model again")
        return size


def _common(keys: Hyperparameters) -> Config:
    return {
        "vocab_size": keys.rows("token_embd.weight"),
        "hidden_size": keys.get("embedding_length"),
        "intermediate_size": keys.get("feed_forward_length"),
        "num_hidden_layers": keys.get("block_count") - keys.get("nextn_predict_layers", 0),
        "num_attention_heads": keys.get("attention.head_count"),
        "num_key_value_heads": keys.get("attention.head_count_kv", keys.get("attention.head_count")),
        "head_dim": keys.head_dim,
        "num_experts_per_tok": keys.get("expert_used_count"),
        "max_position_embeddings": keys.get("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "attention_bias": _has_qkv_bias(keys),
        "rope_parameters": _rope(keys),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # the tokenizer has these
    }


def _has_qkv_bias(keys: Hyperparameters) -> bool:
    return any(keys.has(f"attn_{name}.bias") for name in ("q", "qkv", "kv_a_mqa"))


def _rope(keys: Hyperparameters) -> Config:
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)}
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear", 0))
    if kind == "none" or (kind in ("linear", "yarn") and not factor):
        return rope
    if kind == "linear":
        return rope | {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        raise ExpertdError(f"cannot serve {keys.name}, whose RoPE scaling is {kind}")
    all_dim = keys.get("rope.scaling.yarn_log_multiplier", 0) * 10 or None  # the converter stores a tenth
    yarn = {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": keys.get(
            "rope.scaling.original_context_length", keys.get("context_length")
        ),
        "attention_factor": keys.get("rope.scaling.yarn_attn_factor", None),
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast", None),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow", None),
        "mscale": all_dim,  # it is not stored, and published models have the two equal
        "mscale_all_dim": all_dim,
    }
    return rope | {key: value for key, value in yarn.items() if value is not None}


def _granite(keys: Hyperparameters) -> Config:
    return {
        "embedding_multiplier": keys.get("embedding_scale", 1.0),
        "attention_multiplier": keys.get("attention.scale", keys.head_dim**-0.5),
        "residual_multiplier": keys.get("residual_scale", 1.0),
        "logits_scaling": keys.get("logit_scale", 1.0),
    }


def _qwen3(keys: Hyperparameters) -> Config:
    width = keys.get("expert_feed_forward_length", None) or keys.rows("ffn_up_exps.weight")
    return {"moe_intermediate_size": width, "norm_topk_prob": True}


def _qwen2(keys: Hyperparameters) -> Config:
    return _qwen3(keys) | {
        "norm_topk_prob": False,
        "qkv_bias": _has_qkv_bias(keys),
        "shared_expert_intermediate_size": keys.rows("ffn_up_shexp.weight"),
    }


def _sigmoid_gated(keys: Hyperparameters) -> Config:
    if keys.get("expert_gating_func", _SIGMOID_GATING) != _SIGMOID_GATING or not keys.has("exp_probs_b.bias"):
        raise ExpertdError(f"cannot serve {keys.name}, whose gate is not DeepSeek-V3's sigmoid with a bias")
    return {
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
        "n_shared_experts": keys.get("expert_shared_count", 0),
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "routed_scaling_factor": keys.get("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "n_group": keys.get("expert_group_count", 0) or 1,
        "topk_group": keys.get("expert_group_used_count", 0) or 1,
    }


def _glm(keys: Hyperparameters) -> Config:
    rotated = keys.get("rope.dimension_count", keys.head_dim) / keys.head_dim
    return _sigmoid_gated(keys) | {
        "use_qk_norm": keys.has("attn_q_norm.weight"),
        "rope_parameters": _rope(keys) | {"partial_rotary_factor": rotated},
    }


def _gpt_oss(keys: Hyperparameters) -> Config:
    rope = _rope(keys)
    return {
        "intermediate_size": keys.get("expert_feed_forward_length"),
        "sliding_window": keys.get("attention.sliding_window"),
        "rope_parameters": rope | {"truncate": False} if rope["rope_type"] == "yarn" else rope,
    }


def _deepseek(keys: Hyperparameters) -> Config:
    """Newer files give the cache's sizes as those of keys and values, and the heads' under `_mla`."""
    if keys.get("attention.temperature_scale", 0):
        raise ExpertdError(f"cannot serve {keys.name}, which scales its attention by the position")
    rope_dim = keys.get("rope.dimension_count")
    return _sigmoid_gated(keys) | {
        "num_key_value_heads": keys.get("attention.head_count"),
        "q_lora_rank": keys.get("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": keys.get("attention.kv_lora_rank"),
        "head_dim": rope_dim,
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": keys.get("attention.key_length_mla", keys.head_dim) - rope_dim,
        "v_head_dim": keys.get("attention.value_length_mla", None) or keys.get("attention.value_length"),
    }


class Architecture(NamedTuple):
    model_type: str  # its family
    config: Callable[[Hyperparameters], Config] = lambda keys: {}  # beyond what all have
    rope_interleave: bool = False  # whether the converter reorders the rows of queries and keys


ARCHITECTURES = {
    "granitemoe": Architecture("granitemoe", _granite, rope_interleave=True),
    "llama": Architecture("mixtral", rope_interleave=True),
    "olmoe": Architecture("olmoe"),
    "qwen2moe": Architecture("qwen2_moe", _qwen2),
    "qwen3moe": Architecture("qwen3_moe", _qwen3),
    "glm4moe": Architecture("glm4_moe", _glm),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "deepseek2": Architecture("deepseek_v3", _deepseek),
}


def architecture_of(header: GgufHeader, name: str) -> Architecture:
    """Refuses a file that is not a model of a native family."""
    keys = Hyperparameters(header, name)
    if what := _NOT_MODELS.get(str(header.metadata.get("general.type"))) or _NOT_MODELS.get(
        keys.architecture
    ):
        raise ExpertdError(f"{name} is {what}")
    if not header.tensors:
        raise ExpertdError(f"{name} holds no tensors; give a model's file")
    if keys.get("block_count", 0) and not keys.get("expert_count", 0):
        raise ExpertdError(
            f"{name} is a dense {keys.architecture} model; expertd serves only models with experts"
        )
    if keys.architecture not in ARCHITECTURES:
        raise ExpertdError(
            f"cannot serve {name}, whose architecture is {keys.architecture}; "
            f"those of GGUF files may be {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[keys.architecture]


def config_of(header: GgufHeader, name: str) -> Config:
    architecture, keys = architecture_of(header, name), Hyperparameters(header, name)
    own = {
        "model_type": architecture.model_type,
        FAMILIES[architecture.model_type].num_experts: keys.get("expert_count"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }
    config = _common(keys) | own | architecture.config(keys)
    rotated = round(config["head_dim"] * config["rope_parameters"].get("partial_rotary_factor", 1))
    if keys.get("rope.dimension_count", rotated) != rotated:
        raise ExpertdError(f"cannot serve {name}, which rotates only a part of each head")
    return config
