"""How llama.cpp's converter changes a model's tensors. They are used as it leaves them."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from expertd.models.families.family import MtpLayer
from expertd.models.gguf.architectures import Architecture
from expertd.models.mixers.attention import Attention
from expertd.models.mixers.recurrent import Recurrence
from expertd.models.rope import Rope
from expertd.models.spec import ModelSpec
from expertd.models.sublayers.body import BodySpec
from expertd.models.sublayers.expert_layouts import Separate, per_expert
from expertd.models.sublayers.feed_forward import Moe
from expertd.runtime.errors import ExpertdError
from expertd_kernels import Host

# Experts are stacked by role. The first files of Mixtral had a tensor for each.
_LAYOUTS = (
    Separate(*(f"mlp.experts.{role}_proj.weight" for role in Separate._fields)),
    per_expert("mlp.experts"),
)


def as_converted(spec: ModelSpec, architecture: Architecture) -> ModelSpec:
    def converted(body: BodySpec) -> BodySpec:
        match body:
            case Attention():
                return replace(body, rope_interleave=architecture.rope_interleave)
            case Recurrence():
                return replace(
                    body, shape=body.shape._replace(tiled=architecture.tiled_heads), stores_rates=True
                )
            case Moe(shared=shared):
                if shared and shared.joined:
                    shared = replace(shared, module="mlp.shared_expert", joined=False)
                return replace(body, gates=("mlp.gate",), layouts=_LAYOUTS, shared=shared)
        return body

    return replace(_with_bodies(spec, converted), norm_offset=0.0)


def with_rope_factors(spec: ModelSpec, factors: Host) -> ModelSpec:
    """A divisor for each frequency: Llama 3's scaling, or the still pairs of Gemma 4's global layers."""

    def scaled(body: BodySpec) -> BodySpec:
        if not isinstance(body, Attention) or body.rope != ropes[-1]:
            return body
        if factors.shape != body.rope.frequencies.shape:
            raise ExpertdError(
                f"rope_freqs has {factors.size} values, for {body.rope.frequencies.size} frequencies"
            )
        return replace(body, rope=Rope.of(body.rope.frequencies / factors, body.rope.scale))

    ropes = [
        key.rope for body in spec.bodies for key in body.batch_keys
    ]  # Gemma's last layer is a global one
    return _with_bodies(spec, scaled)


def _with_bodies(spec: ModelSpec, change: Callable[[BodySpec], BodySpec]) -> ModelSpec:
    sublayers = tuple((number, one._replace(body=change(one.body))) for number, one in spec.sublayers)
    mtp = spec.mtp and MtpLayer(cast(Attention, change(spec.mtp.attention)), cast(Moe, change(spec.mtp.moe)))
    return replace(spec, sublayers=sublayers, mtp=mtp)
