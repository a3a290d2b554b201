"""The layers that a router serves: those of a converted folder, or a language model's MoE blocks."""

from collections.abc import Sequence
from functools import partial

from expertd.layers.folder import Entry
from expertd.layers.kinds import Kind
from expertd.layers.layer import LayerRequest, MoeLayer, Routed
from expertd.models.decoder import Decoder
from expertd.planner.requirements import Requirements
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import WAVE_BYTES, ExpertLayer, slot_bytes

# The most (row, expert) pairs in one call to the pool.
CALL_PAIRS = 4096


def needs_of_layers(
    entries: Sequence[Entry], layers: Sequence[ExpertLayer], checkpoint: Checkpoint
) -> Requirements:
    shapes = [layer.shape for layer in layers]
    rows = 4 * CALL_PAIRS * max(2 * shape.hidden_size + shape.output_size for shape in shapes)
    return Requirements(
        experts=sum(shape.experts for shape in shapes),
        expert=slot_bytes(layers),
        worker_scratch=rows + 4 * CALL_PAIRS * max(shape.intermediate_size for shape in shapes) + WAVE_BYTES,
        dense=sum(
            checkpoint.whole(name).nbytes
            for entry in entries
            for name in entry.router_names(checkpoint).values()
        ),
        router_scratch=2 * rows,
    )


def load_layers(
    entries: Sequence[Entry], layers: Sequence[ExpertLayer], checkpoint: Checkpoint, device: str
) -> list[MoeLayer]:
    from expertd.layers.gates import make_gate

    def load(index: int, entry: Entry) -> MoeLayer:
        names = entry.router_names(checkpoint)
        tensors = {role: checkpoint.read_floats(checkpoint.whole(name)) for role, name in names.items()}
        return MoeLayer(
            entry.name,
            entry.kind,
            entry.settings,
            index,
            layers[index].shape,
            make_gate(entry.kind, tensors, device),
        )

    return [load(index, entry) for index, entry in enumerate(entries)]


def blocks_of(decoder: Decoder) -> list[MoeLayer]:
    """Each is named as its module is in transformers."""

    def route(number: int, request: LayerRequest) -> Routed:
        x = request.x
        *rows, shared = decoder.route(number, decoder.kernels.upload(x.reshape(-1, x.shape[-1])))
        return Routed(
            rows[0], rows[1], rows[2], lambda y: (y if shared is None else y + shared).reshape(x.shape)
        )

    spec = decoder.spec
    sparse = [
        (number, layer.top_k, layer.experts) for number, layer in enumerate(spec.layers) if layer.experts
    ]
    return [
        MoeLayer(
            f"model.layers.{number}.{spec.family.block}",
            Kind.BLOCK,
            {"top_k": top_k},
            index,
            shape,
            partial(route, number),
        )
        for index, (number, top_k, shape) in enumerate(sparse)
    ]
