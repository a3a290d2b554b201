"""What routers and workers tell each other, as protobuf messages, and back."""

from collections.abc import Sequence
from dataclasses import asdict, fields

from expertd.rpc.stats import WorkerStats
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import WITH_MTP_HEAD, ExpertLayer, ExpertRegions
from expertd.weights.regions import Region, StoredMatrix
from expertd_kernels import PLAIN, WHOLE, Activation, Clamp, Format
from expertd_kernels.interface import CLAMPS, clamp_parts
from expertd_protos import model_pb2, worker_pb2

# Add one when a router and a worker of different versions would misunderstand each other.
PROTOCOLS = 2, 3, 4
_ACTIVATIONS_OF_PROTOCOL_4 = Activation.SIGMOID, Activation.TANH


def protocol_for(layers: Sequence[ExpertLayer]) -> int:
    """The oldest that describes these experts, so that older workers join if they can compute them."""

    def is_in_protocol_2(matrix: StoredMatrix) -> bool:
        format, block, scales, _ = matrix.encoding
        is_known = format in (*PLAIN, Format.MXFP4) or (format is Format.FLOAT8 and scales in PLAIN)
        return is_known and WHOLE not in (block or ()) and not any(part.layout for part in matrix.regions)

    if any(map(_needs_protocol_4, layers)):
        return 4
    matrices = (matrix for layer in layers for matrix in layer.experts[0] if matrix)
    is_uniform = all(len(set(layer.encodings)) == 1 for layer in layers)
    return 2 if is_uniform and all(map(is_in_protocol_2, matrices)) else 3


def _needs_protocol_4(layer: ExpertLayer) -> bool:
    has_new_layout = any(part.layout.startswith(("powers", "divided")) for part in layer.experts[0].regions)
    return has_new_layout or bool(_clamp_kind(layer)) or layer.activation in _ACTIVATIONS_OF_PROTOCOL_4


def _clamp_kind(layer: ExpertLayer) -> str:
    return "" if isinstance(layer.clamp, Clamp | None) else clamp_parts(layer.clamp)[0]


def identity(
    protocol: int, checkpoint: Checkpoint, settings: str, expert_format: Format | None
) -> model_pb2.Identity:
    return model_pb2.Identity(
        protocol=_spoken(protocol),
        precision=expert_format or checkpoint.precision,
        fingerprint=checkpoint.fingerprint,
        settings=settings,
    )


def adopted(router: model_pb2.Identity) -> model_pb2.Identity:
    """The identity of a worker that takes its experts from that router."""
    return model_pb2.Identity(
        protocol=_spoken(router.protocol),
        precision=router.precision,
        fingerprint=router.fingerprint,
        settings=router.settings,
    )


def _spoken(protocol: int) -> int:
    """Our newest, if we do not know the one asked for."""
    return protocol if protocol in PROTOCOLS else PROTOCOLS[-1]


def expert_format_of(identity: model_pb2.Identity) -> Format | None:
    return next((format for format in Format if format.bits and format == identity.precision), None)


def difference(router: model_pb2.Identity, worker: model_pb2.Identity) -> str | None:
    """Why the two cannot work together, if they cannot."""
    for field, meaning in (
        ("protocol", "protocol version"),
        ("precision", "precision"),
        ("fingerprint", "checkpoint"),
        ("settings", "digest of the layers' settings"),
    ):
        if (ours := getattr(router, field)) != (theirs := getattr(worker, field)):
            if WITH_MTP_HEAD in (ours, theirs):
                return (
                    f"only the {'router' if ours == WITH_MTP_HEAD else 'worker'} has the MTP head's experts; "
                    "give --speculate off to all the routers, or to none, and restart the workers"
                )
            return f"the router's {meaning} is {ours}, but the worker's is {theirs}"
    return None


def encode_layers(layers: Sequence[ExpertLayer]) -> list[model_pb2.ExpertLayer]:
    def region(r: Region) -> model_pb2.Region:
        return model_pb2.Region(
            file=r.file,
            offset=r.offset,
            shape=r.shape,
            format=r.format,
            strides=r.strides,
            block=r.block,
            layout=r.layout,
        )

    def expert(e: ExpertRegions) -> model_pb2.ExpertRegions:
        return model_pb2.ExpertRegions(**{role: region(r) for role, r in e.parts.items()})

    return [
        model_pb2.ExpertLayer(
            activation=layer.activation,
            experts=map(expert, layer.experts),
            clamp=clamp_parts(layer.clamp)[1],
            clamp_kind=_clamp_kind(layer),
            needs_8_bits=layer.needs_8_bits,
        )
        for layer in layers
    ]


def decode_expert(expert: model_pb2.ExpertRegions) -> ExpertRegions:
    def region(r: model_pb2.Region) -> Region:
        place = r.file, r.offset, tuple(r.shape), Format(r.format), tuple(r.strides)
        return Region(*place, (r.block[0], r.block[1]), layout=r.layout)

    return ExpertRegions.of({field.name: region(r) for field, r in expert.ListFields()})


def decode_layers(layers: Sequence[model_pb2.ExpertLayer]) -> list[ExpertLayer]:
    return [
        ExpertLayer(
            Activation(layer.activation),
            tuple(map(decode_expert, layer.experts)),
            CLAMPS[layer.clamp_kind or "offset"](*layer.clamp) if layer.clamp else None,
            layer.needs_8_bits,
        )
        for layer in layers
    ]


def encode_stats(stats: WorkerStats) -> worker_pb2.WorkerStats:
    return worker_pb2.WorkerStats(**asdict(stats))


def decode_stats(stats: worker_pb2.WorkerStats) -> WorkerStats:
    return WorkerStats(**{field.name: getattr(stats, field.name) for field in fields(WorkerStats)})
