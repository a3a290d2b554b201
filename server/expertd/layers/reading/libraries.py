"""How soft-moe-pytorch, st-moe-pytorch, ScatterMoE and V-MoE lay a layer out."""

from expertd.layers.kinds import Found, Kind
from expertd.layers.reading.keys import Keys
from expertd.layers.reading.stored import floats
from expertd_kernels import Host


def soft(keys: Keys) -> Found:
    slots = keys.take("slot_embeds", None, None, None)
    count, _, width = slots.shape
    router = {
        "slots": slots,
        **_norm(keys, "norm", "norm", width),
        **_norm(keys, "slot_norm", "slot_norm", width),
    }
    return Found(Kind.SOFT, _soft_experts(keys, count, width), router)


def dynamic_soft(keys: Keys) -> Found:
    rows, width = keys.take("to_slot_embeds.0.weight", None, None).shape
    count = max(rows // width, 1)
    router = {"to_slots": keys.take("to_slot_embeds.0.weight", count * width, width)}
    router |= _norm(keys, "norm", "norm", width) | _norm(keys, "to_slot_embeds.2", "slot_norm", width)
    return Found(Kind.DYNAMIC_SOFT, _soft_experts(keys, count, width), router)


def vmoe(keys: Keys) -> Found:
    mu = keys.take("Router/mu", None, None, None)
    width, count, _ = mu.shape
    up = keys.take("Mlp/Dense_0/kernel", count, width, None)
    intermediate = up.shape[2]
    down = keys.take("Mlp/Dense_1/kernel", count, intermediate, width)
    biases = (
        keys.optional("Mlp/Dense_0/bias", count, intermediate),
        keys.optional("Mlp/Dense_1/bias", count, width),
    )
    router = {"slots": mu.transpose(1, 2, 0), "scale": _scalar(keys, "Router/scale")}
    return Found(Kind.VMOE, _ffn(keys, up.swapaxes(1, 2), down.swapaxes(1, 2), *biases), router)


def st(keys: Keys) -> Found:
    gate = keys.take("gate.to_gates.weight", None, None)
    count, width = gate.shape
    thresholds = keys.take("gate.threshold_eval", None)
    if len(thresholds) > count:
        raise keys.error("gate.threshold_eval", f"has more choices than the {count} experts")
    net = "experts.experts.{}.net." if "experts.experts.0.net.0.weight" in keys else "experts.{}.net."
    experts = _listed(keys, f"{net}0", f"{net}2", count, width)
    if "gate" not in experts:
        raise keys.error(f"{net.format(0)}0.weight", "is not that of a GEGLU expert")
    if f"{net.format(0)}1.mult_bias" in keys:  # folded in, and so in float32
        gain = floats(keys.stacked(f"{net}1.mult_bias", count, experts["up"].shape[1]))
        experts |= {
            "up": floats(experts["up"]) * gain[..., None],
            "up_bias": floats(experts["up_bias"]) * gain,
        }
    return Found(Kind.ST, experts, {"gate": gate, "thresholds": thresholds})


def st_block(keys: Keys) -> Found:
    layer = st(keys.under("moe."))
    width = layer.router["gate"].shape[1]
    router = layer.router | _norm(keys, "moe_prenorm", "norm", width)
    for name in (name for name in ("before", "after") if f"ff_{name}.net.0.gamma" in keys):
        net = keys.under(f"ff_{name}.net.")
        intermediate = net.take("3.weight", width, None).shape[1]
        router |= _norm(net, "0", f"{name}.norm", width)
        router |= {
            f"{name}.in": net.take("1.weight", 2 * intermediate, width),
            f"{name}.in_bias": net.take("1.bias", 2 * intermediate),
            f"{name}.out": net.take("3.weight", width, intermediate),
            f"{name}.out_bias": net.take("3.bias", width),
        }
        router |= {f"{name}.gain": net.take("2.mult_bias", intermediate)} if "2.mult_bias" in net else {}
    return Found(Kind.ST_BLOCK, layer.experts, router)


def scatter(keys: Keys) -> Found:
    first = keys.take("experts.weight", None, None, None)
    count, rows, _ = first.shape
    down = keys.take("output_experts.weight", count, None, None)
    biases = (
        keys.optional("experts.bias", count, rows),
        keys.optional("output_experts.bias", count, down.shape[1]),
    )
    return Found(Kind.SCATTER, _ffn(keys, first, down, *biases), {})


def _norm(keys: Keys, name: str, role: str, width: int) -> dict[str, Host]:
    parts = ["gamma", "beta"] if f"{name}.beta" in keys else ["gamma"]
    return {f"{role}.{part}": keys.take(f"{name}.{part}", width) for part in parts}


def _scalar(keys: Keys, name: str) -> Host:
    return keys.take(name, *[1] * keys.any_shape(name).ndim).reshape(1)


def _soft_experts(keys: Keys, count: int, width: int) -> dict[str, Host]:
    expert = "experts.experts.{}." if "experts.experts.0.0.weight" in keys else "experts.{}."
    return _listed(keys, f"{expert}0", f"{expert}3", count, width)


def _listed(keys: Keys, first: str, second: str, count: int, width: int) -> dict[str, Host]:
    """Experts that are each two `Linear` modules."""
    up = keys.stacked(f"{first}.weight", count, None, width)
    down = keys.stacked(f"{second}.weight", count, width, None)
    biases = keys.stacked(f"{first}.bias", count, up.shape[1]), keys.stacked(f"{second}.bias", count, width)
    return _ffn(keys, up, down, *biases)


def _ffn(keys: Keys, first: Host, down: Host, bias: Host | None, down_bias: Host | None) -> dict[str, Host]:
    """If `first` has twice the hidden rows, it is the second half that is activated."""
    rows, intermediate = first.shape[1], down.shape[2]
    if rows not in (intermediate, 2 * intermediate):
        raise keys.error("experts", f"go up to {rows} hidden values, but down from {intermediate}")
    experts = {"down": down} | ({} if down_bias is None else {"down_bias": down_bias})
    for role, start in zip(("up", "gate"), range(0, rows, intermediate), strict=False):
        experts[role] = first[:, start : start + intermediate]
        experts |= {} if bias is None else {f"{role}_bias": bias[:, start : start + intermediate]}
    return experts
