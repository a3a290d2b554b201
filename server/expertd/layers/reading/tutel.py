"""How Tutel lays a layer out, over any number of ranks.

Rank r holds experts r * n onwards. With more ranks than experts, consecutive ranks share one, each with a
padded slice of it. One rule merges both: join the ranks' values, cut them into experts, and trim.
"""

from collections.abc import Sequence

import numpy as np

from expertd.layers.kinds import Found, Kind
from expertd.layers.reading.keys import Keys
from expertd.runtime.errors import ExpertdError
from expertd_kernels import Host

ANCHORS = "experts.batched_fc1_w", "experts.W_fc1"


def tutel(ranks: Sequence[Keys]) -> Found:
    first = ranks[0]
    router, count, width = _gates(first)
    for rank, keys in enumerate(ranks):
        if any(not np.array_equal(values, router.get(name)) for name, values in _gates(keys)[0].items()):  # type: ignore[arg-type]
            raise first.error(
                "gates", f"differ between ranks 0 and {rank}, so those files are not of one save"
            )
    if max(count, len(ranks)) % min(count, len(ranks)):
        raise _incomplete(first, len(ranks), count)
    sharing = max(len(ranks) // count, 1)

    def merged(name: str, *shape: int) -> Host:
        parts = [keys.take(f"experts.{name}", *first.any_shape(f"experts.{name}").shape) for keys in ranks]
        whole, size = np.concatenate([part.ravel() for part in parts]), int(np.prod(shape))
        # A gathered file keeps its padding, so only too few values are a sure sign of a missing rank.
        if whole.size % count or not 0 < size <= whole.size // count < 2 * size:
            raise _incomplete(first, len(ranks), count)
        return whole.reshape(count, -1)[:, :size].reshape(count, *shape)

    if ANCHORS[0] in first:
        local, rows, _ = first.take(ANCHORS[0], None, None, width).shape
        if local * len(ranks) != count * sharing:
            raise _incomplete(first, len(ranks), count)
        intermediate, out_width = (
            rows * sharing,
            first.take("experts.batched_fc2_w", local, rows, None).shape[2],
        )
        experts = {
            "up": merged("batched_fc1_w", intermediate, width),
            "down": merged("batched_fc2_w", intermediate, out_width),
        }
        for role, name, size in [
            ("up", "batched_fc1_bias", intermediate),
            ("down", "batched_fc2_bias", out_width),
        ]:
            experts |= {f"{role}_bias": merged(name, size)} if f"experts.{name}" in first else {}
    else:
        intermediate = first.any_shape(ANCHORS[1]).size * len(ranks) // count // width
        experts = {
            role: merged(name, width, intermediate).swapaxes(1, 2)
            for role, name in [("gate", "W_fc1"), ("up", "W_fc2")]
        }
        experts["down"] = merged("W_fc3", intermediate, width)
    experts["down"] = experts["down"].swapaxes(1, 2)
    _refuse_doubled(ranks, experts["up"])
    return Found(Kind.TUTEL, experts, router, {"ranks_per_expert": sharing})


def _gates(keys: Keys) -> tuple[dict[str, Host], int, int]:
    """Returns the gates' tensors, the number of experts, and the hidden size."""
    router: dict[str, Host] = {}
    count = width = None
    for index in range(keys.count("gates.{}.wg.weight", "gates.{}.sim_matrix")):
        gate = keys.under(f"gates.{index}.")
        if "wg.weight" in gate:
            router[f"{index}.gate"] = gate.take("wg.weight", count, width)
            count, width = router[f"{index}.gate"].shape
        else:
            router[f"{index}.project"] = gate.take("cosine_projector.weight", None, width)
            reduced, width = router[f"{index}.project"].shape
            router[f"{index}.project_bias"] = gate.take("cosine_projector.bias", reduced)
            router[f"{index}.similarity"] = gate.take("sim_matrix", reduced, count)
            router[f"{index}.temperature"] = gate.take("temperature", 1)
            count = router[f"{index}.similarity"].shape[1]
    if count is None or width is None:
        raise keys.error("gates.0", "is missing or a custom gate; Swin-MoE keeps its gates in a .master file")
    return router, count, width


def _refuse_doubled(ranks: Sequence[Keys], up: Host) -> None:
    """Rejects two ranks with the same experts. If all experts are equal, another check warns."""
    anchor = next(name for name in ANCHORS if name in ranks[0])
    seen = dict[int, int]()
    if len(ranks) > 1 and not (len(up) > 1 and (up == up[0]).all()):
        for rank, keys in enumerate(ranks):
            if (other := seen.setdefault(hash(keys.any_shape(anchor).tobytes()), rank)) != rank:
                raise keys.error(
                    "experts",
                    f"are the same in ranks {other} and {rank}: doubled, or averaged in training",
                )


def _incomplete(keys: Keys, files: int, count: int) -> ExpertdError:
    return keys.error(
        "experts",
        f"in {files} file{'s' if files > 1 else ''} do not make up the gate's {count}: "
        "a rank is missing or doubled. Give a quoted pattern that matches each rank's file once",
    )
