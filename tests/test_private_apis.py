"""Each private API of another library that the server uses. A failure here means that it has changed."""

import asyncio
import inspect
from datetime import timedelta

import grpc
import pytest
import torch
import transformers
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from expertd.links import torch_private
from expertd.models.hf import transformers_private
from expertd.rpc import grpc_private
from tests.support import models


def test_grpc_waits_for_as_long_as_it_was_told_between_looks_for_signals():
    grpc_private.poll_signals_rarely()
    timeouts = []
    grpc._common.wait(lambda timeout: timeouts.append(timeout), lambda: bool(timeouts))
    assert timeouts == [5.0]


def test_gloo_takes_its_device_and_its_timeout_from_the_options():
    group = torch.distributed.ProcessGroupGloo
    options = torch_private.gloo_options(
        group.create_device(hostname="127.0.0.1"), timedelta(milliseconds=50)
    )
    alone = group(torch.distributed.HashStore(), 0, 1, options)
    assert (len(alone.options._devices), alone.options._threads) == (1, 1)
    assert alone.options._timeout == timedelta(milliseconds=50)
    assert torch_private.Store is torch.distributed.Store


def test_nccls_options_inherit_that_timeout():
    assert isinstance(torch._C._distributed_c10d.Backend.Options._timeout, property)


def test_transformers_experts_modules_have_the_marks_and_the_hooks():
    model = models.build("mixtral")
    modules = list(filter(transformers_private.is_experts_module, model.modules()))
    assert modules == [layer.mlp.experts for layer in model.model.layers]

    gate, up = torch.randn(2, 3, 37)
    gated = transformers_private.apply_gate(modules[0], torch.cat([gate, up], 1))
    torch.testing.assert_close(gated, torch.nn.functional.silu(gate) * up)
    assert modules[0].has_post_expert_norm is False
    assert "_apply_post_expert_norm(" in inspect.getsource(transformers.integrations.moe)

    transformers_private.set_experts_implementation(modules[0], "not registered")
    with pytest.raises(KeyError, match="not registered"):
        model(torch.tensor([[1]]))


def test_transformers_auto_classes_list_their_configs():
    auto = transformers.AutoModelForCausalLM
    assert transformers_private.can_build(auto, transformers.MixtralConfig())
    assert not transformers_private.can_build(auto, transformers.ViTConfig())


def test_transformers_finishes_loading_with_the_same_arguments():
    parameters = inspect.signature(transformers.PreTrainedModel._finalize_model_loading).parameters
    assert list(parameters) == ["model", "load_config", "loading_info"]


def test_uvicorn_runs_the_main_loop_that_the_front_end_overrides():
    assert "self.main_loop()" in inspect.getsource(uvicorn.Server._serve)
    assert "self.handle_exit" in inspect.getsource(uvicorn.Server.capture_signals)
    server = uvicorn.Server(config := uvicorn.Config(lambda *_: None, log_config=None))
    config.load()
    assert asyncio.run(server.on_tick(0)) is False and server.server_state.default_headers


def test_uvicorns_protocol_has_the_hooks_that_the_front_end_overrides():
    protocol = H11Protocol
    events = inspect.getsource(protocol.handle_events)
    assert "self.send_400_response(" in events.partition("except h11.RemoteProtocolError")[2]
    assert "self.on_response_complete" in events and "self.cycle.body +=" in events
