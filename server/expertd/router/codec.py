"""The router's own types as protobuf messages, and back."""

import json
import math

from expertd.layers.layer import LayerRequest, MoeLayer
from expertd.router.cluster.member import Member
from expertd.router.engine.core import EngineOutput
from expertd.router.engine.routed_experts import Route
from expertd.router.engine.sequence import EngineRequest
from expertd.router.sampling.grammars import MAX_GRAMMAR_BYTES
from expertd.router.sampling.penalties import Penalties
from expertd.router.sampling.sampler import Score
from expertd.router.served import ServedLanguageModel
from expertd.rpc import tensors, wire
from expertd_protos import layers_pb2, router_pb2

_MAX_LOGPROBS = 256
_MAX_PENALTY = 2
_MAX_BIAS = 100


def decode_generation(generation: router_pb2.Generation, language: ServedLanguageModel) -> EngineRequest:
    """Raises ValueError for one that cannot be run. Its grammar is compiled in the background."""
    vocab_size, max_model_len = language.vocab_size, language.max_model_len
    prompt, generated = list(generation.prompt), tuple(generation.generated)
    room = max_model_len - len(prompt)
    top_p = generation.top_p if generation.HasField("top_p") else 1.0
    if not prompt:
        raise ValueError("the prompt is empty")
    if len(generated) > room:
        raise ValueError(f"{len(prompt) + len(generated)} tokens exceed the context of {max_model_len}")
    if max(*prompt, *generated, *generation.stop_tokens, 0) >= vocab_size:
        raise ValueError(f"token ids must be below {vocab_size}")
    if not (0 <= generation.temperature < math.inf and 0 <= top_p <= 1):
        raise ValueError("temperature must be at least 0, and top_p from 0 to 1")
    if generation.logprobs > _MAX_LOGPROBS:
        raise ValueError(f"logprobs must be at most {_MAX_LOGPROBS}")
    if not 0 <= generation.min_p <= 1:
        raise ValueError("min_p must be from 0 to 1")
    if len(generation.grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise ValueError(f"the grammar must be at most {MAX_GRAMMAR_BYTES} bytes")
    endless = generation.ignore_eos and not generation.grammar  # nothing can follow a grammar's end
    end_tokens = frozenset(generation.stop_tokens).union(() if endless else language.end_tokens)
    return EngineRequest(
        prompt=prompt,
        max_tokens=min(generation.max_tokens, room) if generation.HasField("max_tokens") else room,
        generated=generated,
        end_tokens=end_tokens,
        temperature=generation.temperature,
        top_k=generation.top_k,
        top_p=top_p,
        seed=generation.seed,
        logprobs=generation.logprobs if generation.HasField("logprobs") else None,
        score_prompt=generation.score_prompt,
        request_id=generation.request_id,
        min_p=generation.min_p,
        penalties=_decode_penalties(generation, vocab_size, end_tokens),
        grammar=language.grammars.compile(generation.grammar) if generation.grammar else None,
        return_experts=generation.return_experts,
        return_prompt_experts=generation.return_prompt_experts,
    )


def _decode_penalties(
    generation: router_pb2.Generation, vocab_size: int, end_tokens: frozenset[int]
) -> Penalties | None:
    min_tokens = 0 if generation.grammar else generation.min_tokens
    penalties = Penalties(
        bias=dict(generation.logit_bias),
        repetition=generation.repetition_penalty if generation.HasField("repetition_penalty") else 1.0,
        frequency=generation.frequency_penalty,
        presence=generation.presence_penalty,
        min_tokens=min_tokens,
        end_tokens=end_tokens if min_tokens else frozenset(),
    )
    if max(penalties.bias, default=0) >= vocab_size:
        raise ValueError(f"the token ids in logit_bias must be below {vocab_size}")
    if not all(abs(bias) <= _MAX_BIAS for bias in penalties.bias.values()):
        raise ValueError(f"the values in logit_bias must be from -{_MAX_BIAS} to {_MAX_BIAS}")
    if not 0 < penalties.repetition < math.inf:
        raise ValueError("repetition_penalty must be finite and above 0")
    for name, value in [("frequency_penalty", penalties.frequency), ("presence_penalty", penalties.presence)]:
        if not abs(value) <= _MAX_PENALTY:
            raise ValueError(f"{name} must be from -{_MAX_PENALTY} to {_MAX_PENALTY}")
    return None if penalties == Penalties() else penalties


def encode_output(output: EngineOutput) -> router_pb2.Output:
    return router_pb2.Output(
        id=output.id,
        token=output.token,
        score=output.score and _encode_score(output.score),
        prompt_scores=map(_encode_score, output.prompt_scores),
        finish=router_pb2.Finish.Value(f"FINISH_{output.finish.name if output.finish else 'UNSPECIFIED'}"),
        error=output.error,
        cached_tokens=output.cached_tokens,
        queued_seconds=output.queued_seconds,
        route=output.route and _encode_route(output.route),
        prompt_routes=map(_encode_route, output.prompt_routes),
    )


def _encode_route(route: Route) -> router_pb2.Route:
    return router_pb2.Route(experts=route.experts, counts=route.counts)


def _encode_score(score: Score) -> router_pb2.Score:
    return router_pb2.Score(
        logprob=score.logprob, top_tokens=score.top_tokens, top_logprobs=score.top_logprobs
    )


def encode_member(member: Member, experts: int) -> router_pb2.WorkerState:
    return router_pb2.WorkerState(
        id=member.id,
        pid=member.pid,
        host=member.host,
        device=member.device,
        link=member.link.kind,
        state=member.state,
        experts=experts,
        stats=wire.encode_stats(member.stats),
        round_trips=member.round_trips,
        round_trip_seconds=member.round_trip_seconds,
    )


def encode_layer(layer: MoeLayer) -> layers_pb2.Layer:
    return layers_pb2.Layer(
        name=layer.name,
        kind=layer.kind,
        experts=layer.shape.experts,
        inputs=[layers_pb2.Port(**port._asdict()) for port in layer.inputs],
        output=layers_pb2.Port(name="output", datatype="FP32", shape=[-1, -1, layer.shape.output_size]),
        settings=json.dumps(layer.settings, sort_keys=True),
    )


def decode_inference(asked: layers_pb2.InferRequest, layer: MoeLayer) -> LayerRequest:
    """Raises ValueError for a request that the layer cannot take."""
    inputs = {tensor.name: tensors.decode(tensor) for tensor in asked.inputs}
    if len(inputs) < len(asked.inputs):
        raise ValueError("two inputs have the same name")
    return layer.check(inputs, {"seed": 0, **asked.parameters})
