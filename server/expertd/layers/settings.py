"""The settings of a single layer, which its weights cannot tell."""

import difflib
import fnmatch
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from expertd.layers.kinds import Kind
from expertd.runtime.errors import ExpertdError
from expertd_kernels import Activation

Settings = dict[str, Any]

PRESETS: dict[str, Settings] = {
    # All that project's configs agree on these. Its cosine router shows in the weights.
    "swin-moe": {
        "activation": "gelu",
        "top_k": 1,
        "capacity_factor": 1.25,
        "normalize_gate": False,
        "batch_prioritized_routing": True,
        "is_postscore": True,
        "fp32_gate": True,
        "gate_index": 0,
        "a2a_ffn_overlap_degree": 1,
        "apply_scores": True,
    }
}
_SPELLINGS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "none": "identity"}
_TRUTHS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)


class _Type(NamedTuple):
    meaning: str
    parse: Callable[[str], Any]
    holds: Callable[[Any], bool] = lambda value: True


_FLAG = _Type("true or false", _TRUTHS.__getitem__)
_COUNT = _Type("a whole number from 1", int, lambda value: 1 <= value < 2**31)
_TYPES = {
    "activation": _Type(
        f"one of {', '.join(Activation)}", lambda text: Activation(_SPELLINGS.get(text, text)).value
    ),
    "capacity_factor": _Type("a number", float, lambda value: abs(value) < 1e9),
    "capacity_factor_eval": _Type("a positive number", float, lambda value: 0 < value < 1e9),
    "threshold_eval": _Type("a number from 0", float, lambda value: 0 <= value < math.inf),
    "gate_index": _Type("a whole number from 0", int, lambda value: value >= 0),
    "seed": _Type("a whole number", int),
    **dict.fromkeys(("top_k", "group_size", "ranks_per_expert", "a2a_ffn_overlap_degree"), _COUNT),
    **dict.fromkeys(("apply_scores", "differentiable_topk", "normalize_gate", "is_postscore"), _FLAG),
    **dict.fromkeys(("batch_prioritized_routing", "fp32_gate"), _FLAG),
}

_NEEDED, _FROM_WEIGHTS = object(), object()
_ST = {
    "activation": "gelu",
    "capacity_factor_eval": 2.0,
    "differentiable_topk": False,
    "threshold_eval": _FROM_WEIGHTS,
    "apply_scores": True,
}
# Each kind's settings, with the library's defaults.
_DEFAULTS: dict[Kind, Settings] = {
    Kind.SOFT: {"activation": "gelu"},
    Kind.DYNAMIC_SOFT: {"activation": "gelu"},
    Kind.VMOE: {"activation": "gelu_tanh", "group_size": _NEEDED},
    Kind.ST: _ST,
    Kind.ST_BLOCK: _ST,
    Kind.SCATTER: {"activation": _NEEDED, "apply_scores": True},
    Kind.TUTEL: {
        "activation": _NEEDED,
        "top_k": 1,
        "capacity_factor": 1.0,
        "normalize_gate": True,
        "is_postscore": True,
        "batch_prioritized_routing": False,
        "fp32_gate": False,
        "gate_index": 0,
        "a2a_ffn_overlap_degree": 1,
        "ranks_per_expert": 1,
        "apply_scores": True,
    },
}


def parse(name: str, value: object) -> Any:
    """Parses a setting from text or from JSON. Raises ValueError."""
    if not (kind := _TYPES.get(name)):
        raise ValueError(f"there is no setting {name}")
    try:
        parsed = kind.parse(str(value).strip().lower())
        if kind.holds(parsed):
            return parsed
    except (ValueError, KeyError):
        pass
    raise ValueError(f"{name} must be {kind.meaning}, not {value!r}")


class Assignment(NamedTuple):
    """`[LAYER:]NAME=VALUE`, where LAYER may be a glob."""

    layers: str | None
    name: str
    value: Any

    @classmethod
    def parse(cls, text: str) -> "Assignment":
        if not (match := re.fullmatch(r"(?:(.+)[:.])?([\w-]+)=(.*)", text.strip())):
            raise ExpertdError(f"--set {text} is not NAME=VALUE or LAYER:NAME=VALUE")
        name, known = match[2].replace("-", "_"), _TYPES.keys() - {"seed"}
        if name not in known:
            close = difflib.get_close_matches(name, known, 1, 0.5)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(sorted(known))}"
            raise ExpertdError(f"--set {text}: there is no setting {name}; {hint}")
        try:
            return cls(match[1], name, parse(name, match[3]))
        except ValueError as error:
            raise ExpertdError(f"--set {text}: {error}") from error

    def applies_to(self, layer: str, kind: Kind) -> bool:
        return self.name in _DEFAULTS[kind] and (
            self.layers in (None, layer) or fnmatch.fnmatchcase(layer, self.layers or "")
        )


class SettingOverrides(NamedTuple):
    """Settings from the command line. One for named layers beats one for all, which beats a preset."""

    assignments: Sequence[Assignment] = ()
    preset: str | None = None

    @classmethod
    def parse(cls, assignments: Sequence[str], preset: str | None) -> "SettingOverrides":
        if preset and preset not in PRESETS:
            raise ExpertdError(f"there is no preset {preset}; the presets are {', '.join(PRESETS)}")
        return cls(sorted(map(Assignment.parse, assignments), key=lambda one: one.layers is not None), preset)

    def check(self, kinds: Mapping[str, Kind]) -> None:
        """Refuses what would change nothing."""
        listed = ", ".join(f"{name} ({kind})" for name, kind in kinds.items())
        if self.preset and Kind.TUTEL not in kinds.values():
            raise ExpertdError(f"--preset {self.preset} is for Tutel's layers, but the layers are {listed}")
        for one in self.assignments:
            if not any(one.applies_to(name, kind) for name, kind in kinds.items()):
                named = f" named {one.layers}" if one.layers else ""
                raise ExpertdError(f"no layer{named} has the setting {one.name}; the layers are {listed}")

    def resolve(self, layer: str, kind: Kind, stored: Settings, *, gated: bool) -> tuple[Settings, Settings]:
        """A layer's settings, and those of them that are only assumed."""
        known = stored | (PRESETS[self.preset] if self.preset and kind is Kind.TUTEL else {})
        known |= {one.name: one.value for one in self.assignments if one.applies_to(layer, kind)}
        defaults = _DEFAULTS[kind]
        if gated and defaults["activation"] is _NEEDED:
            defaults = defaults | {"activation": "silu"}
        assumed = {
            name: value
            for name, value in defaults.items()
            if name not in known and value is not _FROM_WEIGHTS
        }
        for name in (name for name, value in assumed.items() if value is _NEEDED):
            raise ExpertdError(f"{layer} ({kind}) needs --set {name}=VALUE ({_TYPES[name].meaning})")
        return assumed | known, assumed
