"""A tiny model that maps its last token to its next, and a template that ends each prompt with a cue.

The template picks the cue from the history, so a session advances only if each result reaches the prompt.
"""

import itertools
import json
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from agent_rig import mcp_server

Call = tuple[str, dict[str, Any]]
TOUR, GREET, FILL = "TASK-TOUR", "TASK-GREET", "TASK-FILL"
FILE_WORD, SUMMARY = "FILE-WORD-9023", "SUMMARY-7781"
ANSWERS = {
    "toured": "All three results arrived.",
    "greeted": "Hello from the rig.",
    "summary": f"<summary>{SUMMARY}: many pages were read.</summary>",
    "resumed": "The work went on from the summary.",
    "lost": "The history is not what the script expects.",
}
PAGES = 4  # calls take turns among these, since clients stop a model that repeats one
_END, _WIDTH = "<|end|>", 64
_TEMPLATE = """\
{%- if tools %}Use <tool_call>{"name": .., "arguments": ..}</tool_call>: {{ tools | tojson }}{% endif %}
{%- set s = namespace(cue="lost", pages=0, compacted=false) %}
{%- for m in messages %}[{{ m.role }}]{{ m.content }}
  {%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
  {%- set text = m.content or "" %}
  {%- if "$SUMMARY" in text %}{% set s.compacted = true %}
  {%- elif m.role == "user" and s.pages and "summary" in text | lower %}{% set s.cue = "summary" %}
  {%- elif m.role == "user" and "$PAGE" in text %}{% set s.cue = "summary" %}
  {%- elif m.role == "user" and "$TOUR" in text %}{% set s.cue = "file" %}
  {%- elif m.role == "user" and "$GREET" in text %}{% set s.cue = "greeted" %}
  {%- elif m.role == "user" and "$FILL" in text %}{% set s.cue = "page0" %}
  {%- elif s.cue == "file" and "$FILE_WORD" in text %}{% set s.cue = "image" %}
  {%- elif s.cue == "image" and "An image was left out" in text %}{% set s.cue = "word" %}
  {%- elif s.cue == "word" and "$MCP_WORD" in text %}{% set s.cue = "toured" %}
  {%- elif m.role == "tool" and "$PAGE" in text %}
    {%- set s.pages = s.pages + 1 %}{% set s.cue = "page" ~ s.pages % $COUNT %}
  {%- elif m.role == "tool" and "can be called" in text %}
  {%- elif m.role == "tool" and s.cue != "image" %}{% set s.cue = "lost" %}
  {%- elif m.tool_calls and s.cue == "image" and s.looked %}{% set s.cue = "lost" %}
  {%- elif m.tool_calls and s.cue == "image" %}{% set s.looked = true %}
  {%- endif %}
{%- endfor %}
{%- if s.cue == "word" and "Gives a word." not in tools | tojson %}{% set s.cue = "search" %}{% endif -%}
[assistant]<cue:{{ "resumed" if s.compacted else s.cue }}>"""


def save(folder: Path, calls: Mapping[str, Call], corpus: list[Path], context: int) -> None:
    """`calls` has a call for each cue that is no answer. The vocabulary is learnt from `corpus`."""
    scripts = [[f"<cue:{cue}>", answer, _END] for cue, answer in ANSWERS.items()]
    for cue, (name, arguments) in calls.items():
        call = json.dumps({"name": name, "arguments": arguments})
        scripts.append([f"<cue:{cue}>", f"<tool_call>\n{call[:-2]}", "}}\n</tool_call>", _END])
    words = _tokenizer(corpus, [word for script in scripts for word in script[:-1]])
    config = transformers.AutoConfig.for_model(
        "granitemoe",
        vocab_size=len(words),
        hidden_size=_WIDTH,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        num_local_experts=4,
        num_experts_per_tok=2,
        max_position_embeddings=context,
        bos_token_id=words.eos_token_id,
        eos_token_id=words.eos_token_id,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    steps = {pair for script in scripts for pair in itertools.pairwise(words.convert_tokens_to_ids(script))}
    for direction, (token, following) in enumerate(sorted(steps)):
        model.model.embed_tokens.weight[token, direction] = 1000
        model.lm_head.weight[following, direction] = 10
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder)
    words.save_pretrained(folder)


def _tokenizer(corpus: list[Path], added: list[str]) -> Any:
    """Clients budget about four bytes a token, which a vocabulary of single bytes would upset."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=16000, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
    )
    core.train(list(map(str, corpus)), trainer)
    core.add_tokens(added)
    names = {"TOUR": TOUR, "GREET": GREET, "FILL": FILL, "FILE_WORD": FILE_WORD, "SUMMARY": SUMMARY}
    names |= {"MCP_WORD": mcp_server.WORD, "PAGE": mcp_server.PAGE, "COUNT": str(PAGES)}
    template = string.Template(_TEMPLATE).substitute(names)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, chat_template=template)
