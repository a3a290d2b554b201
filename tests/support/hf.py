"""Tiny seeded models of any family in transformers, and the transformers backend in this process."""

import copy

import numpy as np
import torch
import transformers

from expertd.models.hf.meta_model import auto_class
from expertd.models.hf.model import SequenceCache
from expertd.models.hf.source import TransformersSource
from expertd.router.engine.block_pool import BlockPool
from expertd.router.engine.core import Engine
from expertd.router.engine.hf_runner import TransformersRunner
from expertd.router.engine.scheduler import Scheduler
from expertd.router.engine.state_manager import StateManager
from tests.support import models
from tests.support.engines import Loaded

LAYERS = 4
# Each value goes to those of its names that a family's config has.
_SIZES = {
    models.VOCAB: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size out_hidden_size text_hidden_size adapter_in_dim",
    40: "intermediate_size ffn_hidden_size dense_intermediate_size intermediate_size_mlp",
    24: "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size "
    "shared_intermediate_size moe_shared_expert_intermediate_size share_expert_dim",
    16: "head_dim kv_lora_rank q_lora_rank o_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim "
    "linear_head_dim mamba_d_state ssm_state_size index_head_dim swa_head_dim global_head_dim",
    11: "sliding_window",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim qk_nope_head_dim "
    "mamba_chunk_size chunk_size hidden_size_per_layer_input",
    4: "num_hidden_layers num_attention_heads num_heads linear_num_value_heads linear_num_heads "
    "mamba_n_heads mamba_num_heads index_n_heads swa_num_attention_heads",
    2: "num_key_value_heads linear_num_key_heads num_experts_per_tok num_experts_per_token moe_k moe_topk "
    "top_k_experts swa_num_key_value_heads",
    1: "n_group topk_group first_k_dense_replace num_dense_layers n_groups depth n_shared_experts",
    0: "pad_token_id bos_token_id eos_token_id",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_HYBRID = ["linear_attention", "full_attention"] * 2
# What the sizes alone leave dense, without a hybrid's other layers, or inconsistent.
CHANGES = {
    "granitemoehybrid": {"layer_types": _HYBRID, "mamba_d_head": 32},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "gemma4": {"enable_moe_block": True},
    "zaya": {"num_experts_per_tok": 1},
    "step3p7": {"sliding_window": 11},
    "doge": {"is_moe": True},
    "mistral4": {"head_dim": 16},
    "glm5_next": {"qk_rope_head_dim": 0, "head_dim": 0, "qk_head_dim": 8},
    "kolibri1_1": {"index_layers": None},
    "glm4v_moe": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [24, 24]},
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
}


def tiny_config(family):
    default = transformers.AutoConfig.for_model(family)
    return type(default)(**_shrunk(default, CHANGES.get(family, {})))


def _shrunk(config, changes):
    fields, text = copy.deepcopy(config.to_dict()), config.get_text_config()
    layers = fields.get("num_hidden_layers")
    small = {}
    for name, value in fields.items():
        if name in config.sub_configs and value is not None:
            part = getattr(config, name)
            small[name] = _shrunk(part, changes if part is text else {})
        elif isinstance(value, list) and len(value) == layers:
            kinds = [one for n, one in enumerate(value) if one not in value[:n]]
            small[name] = [SIZES[name]] * LAYERS if name in SIZES else (kinds + kinds[-1:] * LAYERS)[:LAYERS]
        elif name in SIZES and (name, value) != ("sliding_window", None):
            small[name] = SIZES[name]
        elif name not in ("per_layer_config", "transformers_version"):
            small[name] = value
    if "qk_rope_head_dim" in small:  # latent attention
        latent = {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 16}
        small |= {name: size for name, size in latent.items() if name in small}
    return small | (changes if config is text else {})


def build(family, auto=None):
    config = tiny_config(family)
    auto = auto or auto_class(config)
    with torch.device("meta"):
        count = auto.from_config(copy.deepcopy(config)).num_parameters()
    if count > 50_000_000:
        raise ValueError(f"the tiny {family} still has {count} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32, experts_implementation="eager")
    for weights in model.eval().requires_grad_(False).parameters():  # norms stay near their start
        weights += torch.randn_like(weights) * 0.1
    return model


class TransformersParts(Loaded):
    def __init__(self, folder, workers=1, limits=None, kernels=None):
        super().__init__(TransformersSource(folder), kernels, workers, limits)
        self.meta, self.model = self.source.meta, self.loaded.language

    def logits(self, tokens, cuts):
        """Computed in the chunks that start at `cuts`."""
        cache, ends = SequenceCache(), [*cuts[1:], len(tokens)]
        parts = [
            self.model.forward(tokens[a:b], cache, b - a, self.dispatcher)
            for a, b in zip(cuts, ends, strict=True)
        ]
        return np.concatenate([self.model.kernels.download(part) for part in parts])

    def engine(self, blocks=256, max_batch_tokens=512):
        scheduler = Scheduler(StateManager(BlockPool(blocks, 0), prefix_caching=False), max_batch_tokens, 16)
        return Engine(scheduler, TransformersRunner(self.model, max_batch_tokens), self.dispatcher)


def logit_error(model, folder):
    """The largest difference from transformers: over a prefill, its second chunk, and cached decode."""
    tokens, served = models.random_tokens(0, 26), TransformersParts(folder)
    try:
        got = served.logits(tokens, [0, 13, *range(20, 26)])
    finally:
        served.membership.close()
    return float(
        np.abs(got - model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()).max()
    )
