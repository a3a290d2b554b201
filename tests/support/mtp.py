"""Tiny Qwen 3.5 checkpoints with an MTP head, and that head in transformers' own modules."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

from tests.support import models

ATTENTION_LAYER = 1  # of the tiny model, whose kind the head's layer has


class OracleHead(torch.nn.Module):
    """Its parameters have the names that follow `mtp.` in a checkpoint."""

    def __init__(self, config):
        super().__init__()
        size = config.hidden_size
        self.fc = torch.nn.Linear(2 * size, size, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            qwen.Qwen3_5MoeRMSNorm(size, config.rms_norm_eps) for _ in range(3)
        )
        self.layers = torch.nn.ModuleList([qwen.Qwen3_5MoeDecoderLayer(config, ATTENTION_LAYER)])
        generator = torch.Generator().manual_seed(1)
        for weights in self.requires_grad_(False).parameters():
            weights.normal_(0.0, 0.15, generator=generator)

    def forward(self, text_model, hidden, following):
        """`hidden[T, D]` and the T tokens that follow give its normalised output."""
        embedded = self.pre_fc_norm_embedding(text_model.embed_tokens(torch.tensor(following)))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], -1))[None]
        angles = text_model.rotary_emb(x, torch.arange(len(hidden)).expand(3, 1, -1))
        mask = torch.full((len(hidden), len(hidden)), -torch.inf).triu(1)[None, None]
        return self.norm(self.layers[0](x, angles, mask))[0]


def build(**changes):
    model = models.build("qwen3_5_moe", **changes)
    return model, OracleHead(model.config.text_config)


def build_predictable(**changes):
    """A token's embedding outweighs what layers add to it, so it settles the next logits. The head knows."""
    model, head = build(**changes)
    text, size = model.model.language_model, model.config.text_config.hidden_size
    text.embed_tokens.weight *= 1e5
    head.fc.weight[:, :size] = 1e4 * torch.eye(size)
    head.pre_fc_norm_embedding.weight.zero_()
    head.norm.weight.copy_(text.norm.weight)
    return model, head


def oracle_logits(model, head, tokens, drafts=()):
    """Row i is for token i + 2. With each of `drafts`, the head takes its own last output for one more."""
    text = model.model.language_model
    hidden = text(input_ids=torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
    following = tokens[1:]
    for draft in drafts:
        hidden, following = torch.cat([hidden, head(text, hidden, following)[-1:]]), [*following, draft]
    return model.lm_head(head(text, hidden, following))


def save(model, head, folder, *, stacked=False):
    """Published heads have their experts one by one, or stacked."""
    tensors = {f"mtp.{name}": one for name, one in head.state_dict().items()}
    if not stacked:
        module = "mtp.layers.0.mlp.experts"
        both, downs = tensors.pop(f"{module}.gate_up_proj"), tensors.pop(f"{module}.down_proj")
        for role, stack in zip(("gate", "up", "down"), (*both.chunk(2, 1), downs), strict=True):
            tensors |= {f"{module}.{n}.{role}_proj.weight": one.clone() for n, one in enumerate(stack)}
    edit_tensors(models.save(model, folder), tensors)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    models.edit_json(folder / "config.json", text_config=text | {"mtp_num_hidden_layers": 1})
    return folder


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: one.clone() for name, one in tensors.items() if one is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
