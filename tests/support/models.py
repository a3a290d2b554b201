"""Tiny seeded models, saved by transformers. Their sizes divide no tile."""

import copy
import itertools
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 301
END, SECOND_END, POISON = 0, 1, 2
SPECIAL = ["<|end|>", "<|turn|>", "<|poison|>"]
# After the first word of a script, the scripted model says the others, and then the end token given.
SCRIPTS = [
    (["<stop>", "ok E", "N", "D!", " more"], END),
    (["<fox>", *(bytes([byte]) for byte in "🦊語".encode()), "a\u2028b"], END),
    (["<turn>", "over"], SECOND_END),
]
TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'refuse' %}{{ raise_exception('not that') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}"
)
_THREE_LAYERS = {"num_hidden_layers": 3, "moe_intermediate_size": 29}
_QWEN = _THREE_LAYERS | {"num_experts": 8, "use_sliding_window": True, "sliding_window": 21}
_DEEPSEEK = _THREE_LAYERS | {"n_routed_experts": 8, "first_k_dense_replace": 1, "routed_scaling_factor": 1.7}
_DEEPSEEK |= {"n_group": 4, "topk_group": 2, "n_shared_experts": 2}
_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 1024}
_LATENT = {"num_key_value_heads": 6, "q_lora_rank": 23, "kv_lora_rank": 19}
_LATENT |= {"qk_nope_head_dim": 9, "qk_rope_head_dim": 6, "v_head_dim": 11}
_DELTA = _THREE_LAYERS | {"num_experts": 8, "shared_expert_intermediate_size": 45, "head_dim": 24}
_DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
_DELTA |= {"linear_key_head_dim": 13, "linear_value_head_dim": 37}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.7}
_GRANITE |= {"logits_scaling": 1.5, "tie_word_embeddings": True}
FAMILIES = {
    "granitemoe": _GRANITE,
    "mixtral": {"sliding_window": 21},
    "olmoe": {"num_experts": 8, "attention_bias": True, "clip_qkv": 1.5},
    "qwen2_moe": _QWEN
    | {"shared_expert_intermediate_size": 45, "max_window_layers": 2, "mlp_only_layers": [1]},
    "qwen3_moe": _QWEN
    | {"head_dim": 14, "norm_topk_prob": True, "attention_bias": True, "mlp_only_layers": [0]},
    "glm4_moe": _DEEPSEEK
    | {"head_dim": 12, "use_qk_norm": True, "attention_bias": True, "n_group": 1, "topk_group": 1},
    "gpt_oss": {"head_dim": 14, "sliding_window": 21, "swiglu_limit": 1.5, "max_position_embeddings": 131072},
    "deepseek_v3": _DEEPSEEK | _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}},
    "glm4_moe_lite": _DEEPSEEK | _LATENT,
    "kimi_k2": _DEEPSEEK | _LATENT | {"n_group": 1, "topk_group": 1},
    "kimi_k25": _DEEPSEEK | _LATENT | {"n_group": 1, "topk_group": 1},
    "minimax_m2": {"head_dim": 16, "rotary_dim": 8},
    "qwen3_next": _DELTA,
    "qwen3_5_moe": _DELTA,
    "qwen4_exp": _DELTA
    | {
        "hc_count": 3,
        "hc_lowrank": 7,
        "output_gate_type": "sigmoid",
        "ple_layer_ids": [1],
        "ple_embed_dim": 20,
    }
    | {"heads_per_ngram": 2, "ngram_vocab_size_base": 100, "split_ngram_parts": 4}
    | {"indexer_n_heads": 12, "indexer_kv_heads": 1, "indexer_head_dim": 10}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e3, "partial_rotary_factor": 0.25}}
    | {"indexer_budget": 12, "indexer_compress_ratio": 4},
    "granitemoehybrid": _GRANITE
    | {"num_hidden_layers": 3, "layer_types": _DELTA["layer_types"], "shared_intermediate_size": 45}
    | {"mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 13, "mamba_chunk_size": 16},
    "nemotron_h": _DEEPSEEK
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "moe"]}
    | {"num_hidden_layers": 5, "head_dim": 14, "moe_shared_expert_intermediate_size": 45, "chunk_size": 16}
    | {"mamba_num_heads": 6, "mamba_head_dim": 11, "n_groups": 3, "ssm_state_size": 13},
    "gemma4": _THREE_LAYERS
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "hidden_size_per_layer_input": 0}
    | {"head_dim": 12, "global_head_dim": 24, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    | {"sliding_window": 21, "final_logit_softcapping": 3.0, "tie_word_embeddings": True},
}
# Those that are published with a vision tower: their text model's type, and a small tower.
_QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 60}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
MULTIMODAL = {
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER),
    "qwen4_exp": ("qwen4_exp_text", _QWEN_TOWER),
    "gemma4": ("gemma4_text", None),
    "kimi_k25": ("deepseek_v3", _TOWER),
}
HYBRIDS = ["qwen3_next", "qwen3_5_moe", "qwen4_exp", "granitemoehybrid", "nemotron_h"]


def build(family, seed=0, text_only=False, **changes):
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 60,
        "intermediate_size": 37,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "max_position_embeddings": 4096,
        "bos_token_id": END,
        "eos_token_id": END,
    }
    text_type, tower = MULTIMODAL.get(family, (family.replace("kimi_k2", "deepseek_v3"), None))
    config = transformers.AutoConfig.for_model(text_type, **copy.deepcopy(sizes | FAMILIES[family] | changes))
    auto = transformers.AutoModelForCausalLM
    if family in MULTIMODAL and not text_only:
        tied, auto = config.tie_word_embeddings, transformers.AutoModelForImageTextToText
        config = transformers.AutoConfig.for_model(
            family, text_config=config, vision_config=tower, tie_word_embeddings=tied
        )
    model = auto.from_config(config, experts_implementation="eager")
    model.published_type = family if family == "kimi_k2" else config.model_type
    model.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    buffers = (named for named in model.named_buffers() if named[0].endswith(("bias", "layer_scalar")))
    for name, weights in [*model.named_parameters(), *buffers]:
        if name.endswith(("A_log", "dt_bias")):  # from a memory of a token to one of a hundred
            weights.normal_(-1.0, 1.5, generator=generator)
        else:
            is_norm = "norm" in name and (weights.is_meta or not weights.eq(0).all())
            is_gain = is_norm or name.endswith(("scale", "scalar", ".D"))
            weights.normal_(1.0 if is_gain else 0.0, 0.15, generator=generator)
    return model


def tokenizer(scripts=SCRIPTS):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: id for id, token in enumerate(SPECIAL + alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.add_tokens(
        [word for words, _ in scripts for word in words if isinstance(word, str) and len(word) > 1]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=SPECIAL[END], chat_template=TEMPLATE
    )


def save(model, folder, **options):
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder, **options)
    if (
        model.config.model_type == "kimi_k25"
    ):  # transformers saves its layers under a name that only the tower has
        rename_tensors(folder, lambda name: name.replace("model.blocks.", "model.layers."))
    if getattr(model, "published_type", None) == "kimi_k2":
        edit_json(folder / "config.json", model_type="kimi_k2")
    tokenizer().save_pretrained(folder)
    return folder


def rename_tensors(folder, rename):
    """An index keeps the old names, since only its list of files is read."""
    for path in folder.glob("*.safetensors"):
        save_file(
            {rename(name): one.clone() for name, one in load_file(path).items()}, path, {"format": "pt"}
        )


def save_scripted(folder, scripts=SCRIPTS):
    """Says the scripts, gives NaN for a prompt with POISON in it, and is otherwise random."""
    model, words = build("granitemoe", tie_word_embeddings=False), tokenizer(scripts)
    ids = {bytes([byte]): id for byte, id in zip("🦊語".encode(), words.encode("🦊語"), strict=True)}
    steps = []
    for script, end in scripts:
        steps += itertools.pairwise([*(ids.get(word) or words.encode(word)[0] for word in script), end])
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    embedding[:, -1], head[:, -1], head[POISON] = 3, 0, 0
    head[POISON, -1] = -1000  # it is never sampled
    for direction, (token, following) in enumerate(steps):
        embedding[token, direction] = 1000
        head[following, direction] = 2
    embedding[POISON] = torch.nan
    save(model, folder)
    words.save_pretrained(folder)
    edit_json(folder / "generation_config.json", eos_token_id=[END, SECOND_END])
    return folder


def edit_json(path, **changes):
    """None removes a key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(
        json.dumps({key: value for key, value in content.items() if changes.get(key, 0) is not None})
    )


def random_tokens(seed, count):
    """Plain ASCII bytes, which start no script."""
    return torch.randint(3, 40, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def oracle_logits(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
