"""The native families. Each declares its layers from its transformers config, and holds no arithmetic."""

from pathlib import Path

from expertd.models.families import deepseek, gemma, granite, nemotron, plain, qwen
from expertd.models.families.family import Family
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import read_json
from expertd.weights.quantization import quantization_of

FAMILIES: dict[str, Family] = {
    name: family
    for module in (granite, plain, qwen, deepseek, gemma, nemotron)
    for name, family in module.FAMILIES.items()
}


def family_named(model_type: object) -> Family | None:
    """A multimodal family's text model has a type of its own."""
    return FAMILIES.get(str(model_type).removesuffix("_text"))


def family_of(folder: Path) -> Family:
    """Needs only config.json, so a model can be refused before its weights are downloaded."""
    model_type = read_json(folder / "config.json").get("model_type")
    if not (family := family_named(model_type)):
        raise ExpertdError(
            f"cannot serve a model of type {model_type}; model_type may be {', '.join(FAMILIES)}"
        )
    quantization_of(folder)
    return family
