"""Sends experts to a worker that has no checkpoint."""

import zlib
from collections.abc import Iterator

import grpc

from expertd.rpc import wire
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.expert_pieces import read_pieces
from expertd.weights.experts import quantized_format
from expertd_protos import model_pb2, router_pb2


def expert_stream(
    checkpoint: Checkpoint,
    identity: model_pb2.Identity,
    experts: router_pb2.ExpertLayers,
    request: router_pb2.FetchExpertsRequest,
    context: grpc.ServicerContext,
) -> Iterator[router_pb2.ExpertPiece]:
    """Reads each piece only when gRPC has room for it."""
    if difference := wire.difference(identity, request.identity):
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, difference[:1000])
    try:
        wanted = _look_up(experts, request)
    except ValueError as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    format = wire.expert_format_of(identity)
    try:
        for key, expert in zip(request.experts, wanted, strict=True):
            checksum = 0
            own_format = format and quantized_format(format, experts.layers[key.layer].needs_8_bits)
            for data in read_pieces(checkpoint, wire.decode_expert(expert), own_format):
                checksum = zlib.crc32(data, checksum)
                yield router_pb2.ExpertPiece(data=data, checksum=checksum)
    except ExpertdError as error:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))


def _look_up(
    experts: router_pb2.ExpertLayers, request: router_pb2.FetchExpertsRequest
) -> list[model_pb2.ExpertRegions]:
    found = {}
    for key in request.experts:
        if key.layer >= len(experts.layers) or key.expert >= len(experts.layers[key.layer].experts):
            raise ValueError(f"there is no expert {key.expert} in layer {key.layer}")
        if (key.layer, key.expert) in found:
            raise ValueError(f"expert {key.expert} of layer {key.layer} is asked for twice")
        found[key.layer, key.expert] = experts.layers[key.layer].experts[key.expert]
    return list(found.values())
