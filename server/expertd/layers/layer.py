"""One request to a layer: its checked inputs, and the rows that it needs from experts."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol

import numpy as np
from typing_extensions import TypeVar

from expertd.layers import settings
from expertd.layers.kinds import Kind
from expertd.layers.settings import Settings
from expertd_kernels import Array, ExpertShape, Host

# The most values in any array that one request makes the router hold.
_MAX_VALUES = 1 << 27
A = TypeVar("A", default=Array)  # a gate computes in torch


class BadRequest(ValueError):
    """A request that the layer cannot take. The message names the cause."""


class LayerRequest(NamedTuple):
    x: Host  # float32
    mask: Host | None = None
    expert_idxs: Host | None = None  # int32
    expert_p: Host | None = None  # float32
    settings: Settings = {}  # noqa: RUF012 (never changed)


class Routed(NamedTuple, Generic[A]):
    """What the seam takes, and what makes the layer's output of its result."""

    x: A
    ids: A
    weights: A
    finish: Callable[[A], A]
    kept: int = 0  # the values that `finish` holds on to


class Gate(Protocol):
    def __call__(self, request: LayerRequest, /) -> Routed:
        """Sees one request, so a neighbour cannot change its answer."""


class Port(NamedTuple):
    name: str
    datatype: str
    shape: tuple[int, ...]
    optional: bool = False


_MASKED = Kind.SOFT, Kind.DYNAMIC_SOFT
_DIMENSIONS = {Kind.SOFT: (2, 3, 4), Kind.DYNAMIC_SOFT: (3, 4), Kind.ST: (3,), Kind.ST_BLOCK: (3,)}
_PER_CALL = {Kind.TUTEL: ("gate_index", "top_k", "capacity_factor")}
_KINDS_OF_VALUE = {"FP32": ("f", "floating-point"), "BOOL": ("b", "BOOL"), "INT64": ("iu", "integers")}


@dataclass(frozen=True)
class MoeLayer:
    name: str
    kind: Kind
    settings: Settings
    index: int  # among the layers that workers hold
    shape: ExpertShape
    gate: Gate

    @property
    def inputs(self) -> list[Port]:
        ports = [Port("input", "FP32", (-1, -1, self.shape.hidden_size))]
        if self.kind in _MASKED:
            ports.append(Port("mask", "BOOL", (-1, -1), optional=True))
        if self.kind is Kind.SCATTER:
            ports.append(Port("expert_idxs", "INT64", (-1, -1)))
            ports.append(Port("expert_p", "FP32", (-1, -1), optional=not self.settings["apply_scores"]))
        return ports

    def output_shape(self, x: Host) -> tuple[int, ...]:
        return x.shape if self.kind in _MASKED else (*x.shape[:-1], self.shape.output_size)

    def check(self, tensors: Mapping[str, Host], parameters: Mapping[str, Any]) -> LayerRequest:
        """Validates a request's inputs. Raises BadRequest."""
        given = _by_port(self.inputs, tensors)
        x, ids, weights = given["input"], given.get("expert_idxs"), given.get("expert_p")
        allowed = _DIMENSIONS.get(self.kind, range(2, 9))
        if x.ndim not in allowed:
            counts = " to ".join(map(str, sorted({allowed[0], allowed[-1]})))
            raise BadRequest(f"input has {x.ndim} dimensions, but this layer takes {counts}")
        image = self.kind in _MASKED and x.ndim == 4
        if (width := x.shape[1 if image else -1]) != self.shape.hidden_size:
            raise BadRequest(
                f"input has {width} {'channels' if image else 'columns'}, "
                f"but this layer's width is {self.shape.hidden_size}"
            )
        tokens = x.size // width
        require_small(tokens, max(self.shape.experts, self.shape.output_size))
        if "mask" in given:
            expected = [len(x), math.prod(x.shape[2:] if image else x.shape[1:-1])]
            if list(given["mask"].shape) != expected:
                raise BadRequest(
                    f"mask has shape {list(given['mask'].shape)}, but the input implies {expected}"
                )
        if ids is not None:
            ids, weights = self._routing(tokens, ids, weights)
        return LayerRequest(x, given.get("mask"), ids, weights, self.settings | self._overrides(parameters))

    def _routing(self, tokens: int, ids: Host, weights: Host | None) -> tuple[Host, Host]:
        if ids.ndim < 2 or math.prod(ids.shape[:-1]) != tokens or not ids.shape[-1]:
            raise BadRequest(f"expert_idxs has shape {list(ids.shape)}, but the input implies [{tokens}, k]")
        if weights is not None and weights.shape != ids.shape:
            raise BadRequest(
                f"expert_p has shape {list(weights.shape)}, but expert_idxs has {list(ids.shape)}"
            )
        if ids.size and not 0 <= ids.min() <= ids.max() < self.shape.experts:
            wrong = ids.min() if ids.min() < 0 else ids.max()
            raise BadRequest(
                f"expert_idxs has {wrong}, which is out of the range 0 to {self.shape.experts - 1}"
            )
        if ids.shape[-1] > max(self.shape.experts, 64):
            raise BadRequest(f"expert_idxs has {ids.shape[-1]} choices a token, more than there are experts")
        ids = ids.reshape(tokens, ids.shape[-1]).astype(np.int32)
        if weights is None or not self.settings["apply_scores"]:
            weights = np.ones(ids.shape, np.float32)
        return ids, weights.reshape(ids.shape)

    def _overrides(self, parameters: Mapping[str, Any]) -> Settings:
        known = ("seed", *_PER_CALL.get(self.kind, ()))
        if unknown := parameters.keys() - set(known):
            raise BadRequest(f"there is no parameter {min(unknown)}; this layer takes {', '.join(known)}")
        try:
            return {name: settings.parse(name, value) for name, value in parameters.items()}
        except ValueError as error:
            raise BadRequest(str(error)) from error


def require_small(*sizes: int) -> None:
    if (count := math.prod(sizes)) > _MAX_VALUES:
        raise BadRequest(
            f"this input needs an array of {count} values, and the limit is {_MAX_VALUES}; send less"
        )


def _by_port(ports: list[Port], tensors: Mapping[str, Host]) -> dict[str, Host]:
    """Floats become float32."""
    if unknown := tensors.keys() - {port.name for port in ports}:
        raise BadRequest(
            f"there is no input {min(unknown)}; this layer takes {', '.join(port.name for port in ports)}"
        )
    given = {}
    for port in ports:
        if (values := tensors.get(port.name)) is None:
            if not port.optional:
                raise BadRequest(f"the input {port.name} is missing")
            continue
        kinds, meaning = _KINDS_OF_VALUE[port.datatype]
        if values.dtype.kind not in kinds:
            raise BadRequest(f"{port.name} has datatype {values.dtype.name.upper()}, but must be {meaning}")
        if kinds == "f":
            with np.errstate(over="ignore"):
                values = values.astype(np.float32)
            if not np.isfinite(values).all():
                raise BadRequest(f"{port.name} has NaN or infinite values")
        given[port.name] = values
    return given
