"""transformers' model without any weights, from config.json alone."""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from expertd.models.config_checks import check_expert_count, check_limits, check_value, naming_a_field
from expertd.models.hf import transformers_private
from expertd.models.hf.activation import ExpertFunction, identify_function
from expertd.models.spec import end_tokens
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import read_json
from expertd.weights.quantization import quantization_of
from expertd_kernels import ExpertShape, Format

_IMPLEMENTATION = "expertd"
_EXPERT_TENSORS = [name + end for name in ("gate_up_proj", "up_proj", "down_proj") for end in ("", "_bias")]
_OWN_FIELDS = "vocab_size", "hidden_size", "max_position_embeddings", "num_experts_per_tok", "rms_norm_eps"
# transformers has no name for MiniMax-M3 without its vision tower. Its text model computes only this variant.
_MINIMAX_M3_TEXT = "minimax_m3_vl_text"
_MINIMAX_M3_VARIANT = {
    "attention_output_gate": False,
    "n_shared_experts": 1,
    "qk_norm_type": "per_head",
    "scoring_func": "sigmoid",
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "use_routing_bias": True,
}

# `TransformersModel` gives each module its `dispatch`.
ALL_EXPERTS_FUNCTIONS.register(
    _IMPLEMENTATION, lambda module, *rows, **named: module.dispatch(*rows, **named)
)


@dataclass(frozen=True)
class ExpertsModule:
    """One layer's experts module."""

    name: str
    module: Any
    shape: ExpertShape
    function: ExpertFunction
    tensors: dict[str, tuple[int, ...]]  # the shapes of those that belong to the workers


class MetaModel:
    """Raises for a model that cannot be served, so that happens before its weights are downloaded."""

    def __init__(self, folder: Path) -> None:
        self.content = content = read_json(folder / "config.json")
        check_limits(content, "config.json")
        self.model_type = str(content.get("model_type"))
        self.has_text_config = "text_config" in content
        self.quantization = quantization_of(folder)
        try:
            self.model = _build(folder, content)
            self.blocks: list[ExpertsModule] = []
            for name, module in self.model.named_modules():
                if transformers_private.is_experts_module(module):
                    self.blocks.append(_block(name, module, [block.function for block in self.blocks[-1:]]))
            self._text = text = self.model.config.get_text_config()
            if not self.blocks:
                raise ExpertdError(_why_no_experts(self.model))
            if "reference_sliding_attention" in (getattr(text, "layer_types", None) or ()):
                raise ExpertdError("its attention depends on where a prefill ends, and prompts go in chunks")
        except ExpertdError as error:
            raise ExpertdError(f"cannot serve this {self.model_type} model: {error}") from error
        check_expert_count(sum(block.shape.experts for block in self.blocks), "config.json")
        for name in _OWN_FIELDS:
            for value in self._values(name):
                check_value(name, value, "config.json")
        declared = str(content.get("dtype") or content.get("torch_dtype") or text.dtype)
        self.format = next((f for f in Format if declared.removeprefix("torch.") == f), Format.FLOAT32)
        head = self.model.get_output_embeddings()
        self.vocab_size: int = min(text.vocab_size, getattr(head, "out_features", text.vocab_size))
        self.end_tokens = end_tokens(folder, content.get("eos_token_id"), getattr(text, "eos_token_id", None))
        experts = {f"{block.name}.{name}" for block in self.blocks for name in block.tensors}
        # The parameters and stored buffers that the router holds. A tied one is there under each name.
        self.dense_tensors: dict[str, Any] = {
            name: tensor
            for name, tensor in self.model.state_dict(keep_vars=True).items()
            if name not in experts
        }

    def transforms(self) -> list[Any]:
        """transformers' renamings and converters from a checkpoint's tensors to the model's."""
        own: list[Any] = get_model_conversion_mapping(self.model)
        if self.model.config.model_type != _MINIMAX_M3_TEXT:
            return own
        of_whole = get_checkpoint_conversion_mapping("minimax_m3_vl")
        return [
            WeightRenaming(r"^language_model\.model\.", "model."),
            WeightRenaming(r"^language_model\.lm_head", "lm_head"),
            *(one for one in of_whole if not one.source_patterns[0].startswith("^")),
            *own,
        ]

    def largest(self, name: str) -> int:
        """A size's largest value in any layer, or 0 if the config has none."""
        return int(max(self._values(name), default=0))

    def _values(self, name: str) -> list[Any]:
        configs = self._text.per_layer_config if self._text.is_heterogeneous else [self._text]
        given = (getattr(config, name, None) for config in configs)
        return [
            one
            for value in given
            for one in (value if isinstance(value, list) else [value])
            if one is not None
        ]


def _build(folder: Path, content: dict[str, Any]) -> Any:
    model_type = str(content.get("model_type"))
    if model_type != "minimax_m3" and model_type not in transformers.CONFIG_MAPPING:
        raise ExpertdError(
            f"transformers {transformers.__version__} does not know that model_type, and a repository's own "
            "code is never run; try a newer transformers"
        )
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def attempt(changed: dict[str, Any]) -> Any:
        return _on_meta_device(transformers.AutoConfig.for_model(**copy.deepcopy(changed)))

    try:
        if model_type == "minimax_m3":
            model = _on_meta_device(_minimax_m3_config(content))
        else:
            model = _on_meta_device(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
    except ExpertdError:
        raise
    except Exception as error:  # its validators raise several unrelated types
        reason = f"transformers cannot build it: {error}"
        raise ExpertdError(naming_a_field(reason, content, attempt)) from error
    for module in filter(transformers_private.is_experts_module, model.modules()):
        transformers_private.set_experts_implementation(module, _IMPLEMENTATION)
    return model.eval().requires_grad_(False)


def _on_meta_device(config: Any) -> Any:
    auto = auto_class(config)
    with torch.device("meta"):
        # The attention is never the config's choice, which may name a kernel on the hub.
        return auto.from_config(
            config,
            dtype=torch.float32,
            attn_implementation=None,
            experts_implementation="eager",
            trust_remote_code=False,
        )


def _minimax_m3_config(content: dict[str, Any]) -> Any:
    for name, value in _MINIMAX_M3_VARIANT.items():
        if content.get(name, value) != value:
            raise ExpertdError(f"transformers does not compute it with {name} {content[name]!r}")
    return transformers.CONFIG_MAPPING[_MINIMAX_M3_TEXT].from_dict(content | {"model_type": _MINIMAX_M3_TEXT})


def auto_class(config: Any) -> Any:
    """A model that also takes images is served for its text."""
    if not config.is_encoder_decoder and "diffusion" not in config.model_type:
        for auto in (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
            if transformers_private.can_build(auto, config):
                return auto
    raise ExpertdError("it is not a causal language model")


def _why_no_experts(model: Any) -> str:
    if any(
        re.search("expert|moe$", f"{name} {type(one).__name__}".lower())
        for name, one in model.named_modules()
    ):
        return "its experts do not use transformers' experts interface"
    return "it is dense, with no experts to spread over workers; give a mixture-of-experts model"


def _block(name: str, module: Any, likely: list[ExpertFunction]) -> ExpertsModule:
    own = dict(module.named_parameters(recurse=False))
    tensors = {tensor: tuple(own[tensor].shape) for tensor in _EXPERT_TENSORS if tensor in own}
    first = tensors.get("gate_up_proj" if module.has_gate else "up_proj", ())
    down = tensors.get("down_proj", ())
    if len(first) != 3 or len(down) != 3 or first[0] != down[0]:
        raise ExpertdError("its experts are not all feed-forward networks of one shape")
    (_, hidden_size), (output_size, intermediate_size) = (
        s[:0:-1] if module.is_transposed else s[1:] for s in (first, down)
    )
    function = identify_function(module, intermediate_size, likely)
    shape = ExpertShape(
        down[0],
        hidden_size,
        intermediate_size,
        output_size,
        module.has_gate,
        function.activation,
        function.clamp,
    )
    return ExpertsModule(name, module, shape, function, tensors)
