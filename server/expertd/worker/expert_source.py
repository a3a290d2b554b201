"""Where a worker's experts come from: a checkpoint on its host, or else its routers."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from expertd.config.commands import WorkerConfig
from expertd.rpc import wire
from expertd.rpc.auth import ClusterAuth
from expertd.runtime.addresses import Address
from expertd.runtime.errors import ExpertdError
from expertd.weights import hub, quantized_cache
from expertd.weights.checkpoint import Checkpoint, has_weight_files
from expertd.weights.expert_file import ExpertFile
from expertd.weights.experts import ExpertLayer
from expertd.weights.gguf import download
from expertd.weights.gguf.container import first_part, is_gguf, open_checkpoint
from expertd.weights.gguf.file_names import parts_of
from expertd.worker.fetching.fetch_cache import FetchCache
from expertd.worker.fetching.fetcher import Fetcher
from expertd.worker.fetching.supply import ExpertSupply
from expertd_protos import model_pb2, router_pb2

log = logging.getLogger("expertd.worker")


class OpenExperts(NamedTuple):
    checkpoint: Checkpoint
    layers: Sequence[ExpertLayer]
    identity: model_pb2.Identity
    supply: ExpertSupply


def open_experts(
    config: WorkerConfig,
    auth: ClusterAuth,
    router: Address,
    model: model_pb2.Model,
    experts: router_pb2.ExpertLayers,
) -> OpenExperts:
    """`model` and `experts` are what that router has said."""
    path = _find_checkpoint(model, config.model_path)
    if not path and experts.weights_version:
        return _open_fetched(config, auth, router, model, experts)
    checkpoint = open_checkpoint(path or _download_checkpoint(model))
    format = wire.expert_format_of(model.identity)  # it takes this, and its activations, from the router
    identity = wire.identity(model.identity.protocol, checkpoint, model.identity.settings, format)
    _require_match(router, model, identity)
    checkpoint, layers = quantized_cache.open_quantized(
        checkpoint, wire.decode_layers(experts.layers), format
    )
    return OpenExperts(checkpoint, layers, identity, ExpertSupply())


def _open_fetched(
    config: WorkerConfig,
    auth: ClusterAuth,
    router: Address,
    model: model_pb2.Model,
    experts: router_pb2.ExpertLayers,
) -> OpenExperts:
    identity = wire.adopted(model.identity)
    _require_match(router, model, identity)
    layers = wire.decode_layers(experts.layers)
    if format := wire.expert_format_of(identity):
        layers = quantized_cache.quantized_sizes(layers, format)
    version = identity.fingerprint, quantized_cache.VERSION, experts.SerializeToString(deterministic=True)
    file = ExpertFile.claim(model.name, identity.precision, version, layers)
    log.info("this host has no copy of %s, so its experts are fetched into %s", model.name, file.path)
    routers = sorted(config.join, key=lambda one: one != router)
    cache = FetchCache(file, Fetcher(routers, auth, identity, file.sizes), config.fetch_cache)
    return OpenExperts(cache.checkpoint, cache.layers, identity, cache)


def _require_match(router: Address, model: model_pb2.Model, identity: model_pb2.Identity) -> None:
    if difference := wire.difference(model.identity, identity):  # the byte ranges would mean nothing
        raise ExpertdError(f"cannot join {router}: {difference}")


def _find_checkpoint(model: model_pb2.Model, given: Path | None) -> Path | None:
    """The one given, or a whole one on this host: at the router's path, or in the hub's cache."""
    routers = Path(model.folder)
    if given:
        return _within(given, routers) if given.is_dir() else first_part(given)
    if _is_whole(routers):
        return routers
    if origin := hub.origin_of(routers):
        cached = hub.snapshot_folder(origin.repository, origin.commit) / origin.name
        return cached if _is_whole(cached) else None
    return None


def _download_checkpoint(model: model_pb2.Model) -> Path:
    """For a worker whose router is of a release that sends no experts."""
    routers = Path(model.folder)
    if not model.revision:
        raise ExpertdError(
            f"the router's {routers} is missing on this host, and the router is too old to send experts; "
            "upgrade it, or give `expertd worker` --model-path"
        )
    return download.fetch(routers) if is_gguf(routers) else hub.locate(model.name, model.revision)


def _within(folder: Path, routers: Path) -> Path:
    if not is_gguf(routers):
        return folder
    nested = folder / routers.parent.name / routers.name
    return nested if nested.exists() else folder / routers.name


def _is_whole(path: Path) -> bool:
    with contextlib.suppress(OSError, ExpertdError):  # it may be another user's
        return all(map(Path.exists, parts_of(path))) if is_gguf(path) else has_weight_files(path)
    return False
