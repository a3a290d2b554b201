"""Tiny seeded models, saved by transformers. Their sizes divide no tile."""

import itertools
import json

import torch
import transformers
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
FAMILIES = {
    "granitemoe": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.5,
        "tie_word_embeddings": True,
    },
    "mixtral": {"sliding_window": 21},
    "olmoe": {"num_experts": 8, "attention_bias": True, "clip_qkv": 1.5},
    "qwen2_moe": _QWEN
    | {"shared_expert_intermediate_size": 45, "max_window_layers": 2, "mlp_only_layers": [1]},
    "qwen3_moe": _QWEN
    | {"head_dim": 14, "norm_topk_prob": True, "attention_bias": True, "mlp_only_layers": [0]},
    "glm4_moe": _DEEPSEEK
    | {"head_dim": 12, "use_qk_norm": True, "attention_bias": True, "n_group": 1, "topk_group": 1},
    "gpt_oss": {"head_dim": 14, "sliding_window": 21, "swiglu_limit": 1.5, "max_position_embeddings": 131072},
    "deepseek_v3": _DEEPSEEK
    | {
        "num_key_value_heads": 6,
        "q_lora_rank": 23,
        "kv_lora_rank": 19,
        "qk_nope_head_dim": 9,
        "qk_rope_head_dim": 6,
        "v_head_dim": 11,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.8},
    },
}


def build(family, seed=0, **changes):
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
    config = transformers.AutoConfig.for_model(family, **sizes | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, weights in [*model.named_parameters(), *(b for b in model.named_buffers() if "bias" in b[0])]:
        weights.normal_(1.0 if "norm" in name else 0.0, 0.15, generator=generator)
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
    tokenizer().save_pretrained(folder)
    return folder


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
    return model(torch.tensor([tokens])).logits[0]
