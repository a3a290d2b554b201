"""Tiny seeded models of any family in transformers, and the transformers backend in this process."""

import copy

import numpy as np
import torch
import transformers

from expertd.models.hf.meta_model import auto_class
from expertd.models.hf.sequence_cache import SequenceCache
from expertd.models.hf.source import TransformersSource
from expertd.models.state import PoolSizes
from expertd.planner.plan import KVBudget
from expertd.router.served import make_engine
from expertd_kernels import BLOCK_TOKENS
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
    0.9: "swiglu_limit",
    1: "n_group topk_group first_k_dense_replace num_dense_layers n_groups depth n_shared_experts",
    0: "pad_token_id bos_token_id eos_token_id",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_HYBRID = ["linear_attention", "full_attention"] * 2
# It leaves tokens out. With fewer heads some scores are all zero, and top-k breaks ties as it likes.
_INDEXER = {"index_topk": 8, "index_n_heads": 32}
_INKLING = {"unpadded_vocab_size": models.VOCAB, "sliding_window_size": 11, "n_layers_per_attn_res_block": 1}
_INKLING |= {"mlp_gate_softcap": 0.7, "mlp_up_softcap": 1.1, "rel_extent": 16}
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
    "glm5_next": {"qk_rope_head_dim": 0, "head_dim": 0, "qk_head_dim": 8, "index_kpool": 4} | _INDEXER,
    "glm_moe_dsa": _INDEXER,
    "deepseek_v32": _INDEXER,
    "deepseek_v4": _INDEXER
    | {"index_topk": 3, "o_groups": 2, "num_key_value_heads": 1, "mlp_layer_types": ["hash_moe", "moe"] * 2}
    | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}},
    "minimax_m3_vl": {"layer_types": ["full_attention", "indexed_attention"] * 2, "rotary_dim": 8}
    | {"mlp_layer_types": ["dense", *["sparse"] * 3], "index_block_size": 4, "index_topk_blocks": 3}
    | {"index_n_heads": 2},
    "kolibri1_1": {"index_layers": None},
    "glm4v_moe": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [24, 24]},
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING | {"loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
}


def tiny_config(family, **changes):
    default = transformers.AutoConfig.for_model(family)
    return type(default)(**_shrunk(default, CHANGES.get(family, {}) | changes))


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


def build(family, auto=None, **changes):
    config = tiny_config(family, **changes)
    auto = auto or auto_class(config)
    with torch.device("meta"):
        count = auto.from_config(copy.deepcopy(config)).num_parameters()
    if count > 50_000_000:
        raise ValueError(f"the tiny {family} still has {count} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32, experts_implementation="eager")
    for weights in model.eval().requires_grad_(False).parameters():  # norms stay near their start
        weights += torch.randn_like(weights) * 0.1
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # each token's experts, in a layer that routes by hash
            table[:] = torch.rand(len(table), SIZES["num_experts"]).argsort()[:, : table.shape[1]]
    return model


def oracle_of(folder):
    auto = auto_class(transformers.AutoConfig.from_pretrained(folder))
    model = auto.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    return model.requires_grad_(False)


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

    def engine(self, blocks=256, max_batch_tokens=512, slots=64):
        """Its budget is that of so many blocks in every layer, and of `slots` recurrent states."""
        kv = KVBudget(PoolSizes(blocks, blocks, slots), blocks, blocks * BLOCK_TOKENS)
        return make_engine(self.model, self.dispatcher, kv, max_batch_tokens, lambda: None, paced=False)


def logit_error(model, folder, kernels=None):
    """The largest difference from transformers: over a prefill, its second chunk, and cached decode."""
    tokens, served = models.random_tokens(0, 26), TransformersParts(folder, kernels=kernels)
    try:
        got = served.logits(tokens, [0, 13, *range(20, 26)])
    finally:
        served.membership.close()
    return float(
        np.abs(got - model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()).max()
    )
