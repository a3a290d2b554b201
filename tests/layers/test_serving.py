"""Every library's layer through one server with three workers, by each kind of client."""

import gzip
import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import st_moe_pytorch
import torch
import tritonclient.http as triton

import expertd_client
from expertd.rpc import tensors
from expertd.rpc.auth import ClusterAuth
from expertd.rpc.channels import open_channel
from expertd.runtime.addresses import Address
from expertd_client._torch import Twin, attach
from expertd_protos import layers_pb2, router_pb2_grpc
from tests.support.layers import CASES, distance, gather, tutel_formula
from tests.support.servers import Server
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

QUIRK, RANDOM = "tutel-bpr-zero-capacity-quirk", "stmoe-random-threshold"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(gather(tmp_path_factory.mktemp("layers")), "--workers=3", "--threads=1") as server:
        yield server.ready()


@pytest.mark.parametrize("name", sorted(CASES.keys() - {QUIRK, RANDOM}))
def test_a_layer_matches_its_library(server, name):
    case = CASES[name]
    for x, expected in case.calls():
        assert distance(server.sdk.layer(name)(x, **case.extras), expected) <= (
            5e-3 if "vmoe" in name else 1e-4
        )


def test_dropless_stays_dropless_under_batch_priority(server):
    case = CASES[QUIRK]
    expected = tutel_formula(case.state(), case.io["input"], lambda best: best / best.sum(-1, keepdim=True))
    assert (
        distance(server.sdk.layer(QUIRK)(case.io["input"]), expected)
        <= 1e-4
        < distance(case.io["output"], expected)
    )


def test_random_routing_follows_the_seed(server):
    layer, x = server.sdk.layer(RANDOM), CASES[RANDOM].io["input"].repeat(8, 1, 1)
    assert layer(x, seed=1).equal(layer(x, seed=1))
    assert not layer(x, seed=1).equal(layer(x, seed=2)) and not layer(x).equal(layer(x))


def test_neighbours_share_calls_and_change_no_bit(server):
    def ask(number):
        case = CASES[names[number % 3]]
        x = torch.randn(case.io["input"].shape, generator=torch.manual_seed(number).clone_state())
        return lambda: layers[number % 3](x, seed=number, **case.extras)

    names = "softmoe-geglu-layernorm-mask", "tutel-top2-drop", "stmoe-top3-drop"
    layers = list(map(server.sdk.layer, names))
    calls = list(map(ask, range(48)))
    alone, before = [call() for call in calls], server.router().layer_calls
    worker = psutil.Process(server.sdk.cluster().workers[0].pid)
    with ThreadPoolExecutor(len(calls)) as threads:
        worker.suspend()  # so that they queue up
        together = [threads.submit(call) for call in calls]
        wait_for(lambda: server.router().running == len(calls) or all(one.done() for one in together))
        worker.resume()
    assert all(one.result().equal(expected) for one, expected in zip(together, alone, strict=True))
    assert server.router().layer_calls - before <= len(calls) // 2


def test_a_request_larger_than_a_call_and_an_empty_one(server):
    case, layer = CASES["scattermoe-mlp"], server.sdk.layer("scattermoe-mlp")
    once = layer(case.io["input"], **case.extras)
    for count in (500, 0):
        extras = {name: values.repeat(count, 1) for name, values in case.extras.items()}
        assert layer(case.io["input"].repeat(count, 1), **extras).equal(once.repeat(count, 1))


@pytest.mark.parametrize("binary", [True, False])
def test_nvidias_client_calls_a_layer(server, binary):
    client, name = triton.InferenceServerClient(server.url.removeprefix("http://")), "scattermoe-glumlp-bias"
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(name, "1")
    assert not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    inputs = []
    for port in client.get_model_metadata(name)["inputs"]:
        values = CASES[name].io[port["name"]].numpy()
        inputs.append(triton.InferInput(port["name"], list(values.shape), port["datatype"]))
        inputs[-1].set_data_from_numpy(values, binary_data=binary)
    outputs = [triton.InferRequestedOutput("output", binary_data=binary)]
    for options in [{"outputs": outputs, "request_id": "7"}, {"request_compression_algorithm": "gzip"}]:
        result = client.infer(name, inputs, **options)
        assert distance(result.as_numpy("output"), CASES[name].io["output"].numpy()) <= 1e-4
        assert result.get_response().get("id") == options.get("request_id")
    with pytest.raises(triton.InferenceServerException, match="expert_idxs is missing"):
        client.infer(name, inputs[:1])
    client.close()


def test_the_routers_grpc_service_offers_the_same_call(server):
    case = CASES["softmoe-basic"]
    request = layers_pb2.InferRequest(
        layer=case.name, inputs=[tensors.encode("input", case.io["input"].numpy(), "FP32")]
    )
    with open_channel(Address.parse(server.router().address), ClusterAuth()) as channel:
        infer = router_pb2_grpc.RouterStub(channel).Infer
        assert distance(tensors.decode(infer(request).output), case.io["output"].numpy()) <= 1e-4
        request.inputs[0].shape[0] = 3
        with pytest.raises(grpc.RpcError, match="but its data has"):
            infer(request)


def tensor(name="input", shape=(1, 32), datatype="FP32", data=(0.5,) * 32, **more):
    return {"name": name, "shape": shape, "datatype": datatype, "data": data, **more}


ROUTING = [tensor("expert_idxs", (1, 2), "INT64", [0, 7]), tensor("expert_p", (1, 2), data=[1, 1])]


@pytest.mark.parametrize(
    ("layer", "body", "cause"),
    [
        ("softmoe-basic", [tensor(shape=(2, 16))], "width is 32"),
        ("softmoe-basic", [tensor(shape=(32,))], "1 dimensions"),
        ("softmoe-basic", [tensor(datatype="INT32", data=[1] * 32)], "datatype INT32"),
        ("softmoe-basic", [tensor(datatype="BYTES")], "datatype 'BYTES'"),
        ("softmoe-basic", [tensor(data=["1"] * 32)], "not of its datatype"),
        ("softmoe-basic", [tensor(data=[float("nan")] * 32)], "NaN"),
        ("softmoe-basic", [tensor(datatype="FP64", data=[1e300] * 32)], "infinite"),
        ("softmoe-basic", [tensor(shape=(2, 32))], "but its data has shape [32]"),
        ("softmoe-basic", [tensor(data=[[1], [1, 2]])], "ragged"),
        ("softmoe-basic", [tensor(shape=(-1, 32))], "cannot have the shape"),
        ("softmoe-basic", [tensor(shape=(2**40, 0, 32), data=[])], "cannot have the shape"),
        ("softmoe-basic", [tensor(data=None)], "either data or binary_data_size"),
        ("softmoe-basic", [tensor(data=None, parameters={"binary_data_size": 128})], "0 bytes are left"),
        ("softmoe-basic", [tensor(), tensor()], "the same name"),
        ("softmoe-basic", [tensor(), tensor("mask", (1, 2), "BOOL", [True, True])], "mask has shape"),
        ("softmoe-basic", [tensor(), *ROUTING], "no input expert_idxs"),
        ("softmoe-basic", {"inputs": [tensor()], "parameters": {"top_k": 2}}, "no parameter top_k"),
        ("softmoe-basic", {"inputs": [tensor()], "outputs": [{"name": "y"}]}, "outputs.0.name"),
        (
            "scattermoe-mlp",
            [tensor(), ROUTING[0] | {"data": [0, 8]}, ROUTING[1]],
            "8, which is out of the range",
        ),
        ("scattermoe-mlp", [tensor(), ROUTING[0] | {"data": [-1, 2**32]}, ROUTING[1]], "-1, which is out of"),
        ("scattermoe-mlp", [tensor(), ROUTING[0] | {"data": [0, 0.5]}, ROUTING[1]], "not of its datatype"),
        ("scattermoe-mlp", [tensor(), ROUTING[0]], "expert_p is missing"),
        ("scattermoe-mlp", [tensor(data=[3e38] * 32), *ROUTING], "output has NaN or infinite"),
        ("vmoe-soft", [tensor(shape=(1, 24), data=[1] * 24)], "multiple of group_size"),
        ("tutel-top2-drop", {"inputs": [tensor()], "parameters": {"gate_index": 1}}, "no such gate"),
        ("tutel-top2-drop", {"inputs": [tensor()], "parameters": {"capacity_factor": 0.5}}, "capacity is 0"),
        ("tutel-top2-drop", {"inputs": [tensor()], "parameters": {"top_k": 0}}, "top_k must be"),
    ],
)
def test_bad_input_gets_a_400_that_names_the_cause(server, layer, body, cause):
    content = json.dumps({"inputs": body} if isinstance(body, list) else body)
    reply = server.http.post(f"/v2/models/{layer}/infer", content=content)
    assert reply.status_code == 400 and cause in reply.json()["error"]


def test_what_is_too_large_or_not_there_is_refused(server):
    path, huge = "/v2/models/softmoe-basic/infer", bytes((64 << 20) + 1)
    for content, headers in [(huge, {}), (gzip.compress(huge, 1), {"Content-Encoding": "gzip"})]:
        reply = server.http.post(path, content=content, headers=headers)
        assert reply.status_code == 413 and "64 MiB" in reply.json()["error"]
    with pytest.raises(expertd_client.RequestError, match="send less"):
        server.sdk.layer("softmoe-dynamic-mask")(torch.zeros(1, 20_000, 16))
    with pytest.raises(expertd_client.RequestError, match="NaN"):
        server.sdk.layer("softmoe-basic")(torch.full((1, 32), torch.nan))
    with pytest.raises(expertd_client.RequestError, match="no layer 'layer'; this server has scatter"):
        server.sdk.layer()
    with pytest.raises(expertd_client.RequestError, match="no language model"):
        server.sdk.chat("hello")
    assert server.sdk.models() == [] and [layer.name for layer in server.sdk.layers()] == list(CASES)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_the_sdk_returns_what_it_is_given_whatever_the_strides(server, dtype):
    layer, wide = (
        server.sdk.layer("softmoe-basic"),
        torch.randn(64, 5, 2, generator=torch.manual_seed(0)).to(dtype),
    )
    x = wide[::2].permute(2, 1, 0)
    expected = layer(x.float().contiguous()).to(dtype)
    with torch.autocast("cpu"):
        assert (y := layer(x)).dtype == dtype and y.equal(expected)
    assert layer(x[:1, :1].expand(2, 1, 32)).equal(layer(x[:1, :1].repeat(2, 1, 1)))
    if dtype != torch.bfloat16:
        for values in (x.numpy(), x.numpy().astype(x.numpy().dtype.newbyteorder(">"))):
            y = layer(values)
            assert isinstance(y, np.ndarray) and y.dtype == values.dtype and (y == expected.numpy()).all()
    with pytest.raises(TypeError, match="NumPy array or a torch tensor"):
        layer(x.tolist())


def stand_in():
    return torch.nn.ModuleDict({"experts": torch.nn.Linear(1, 1)})


@pytest.mark.parametrize(
    ("names", "paths", "expected"),
    [
        (["a.mlp", "ema.a.mlp"], ["a.mlp"], {"a.mlp": "a.mlp"}),
        (["module.a.mlp", "a.mlp"], ["a.mlp"], {"a.mlp": "a.mlp"}),
        (["model.a.mlp"], ["a.mlp", "b.mlp"], {"a.mlp": "model.a.mlp"}),
        (["layer"], ["moe"], {"moe": "layer"}),
        (["model.a.mlp", "ema_model.a.mlp"], ["a.mlp"], "both fit"),
        (["a.head"], ["moe"], "no one MoE module"),
        (["layer"], ["a.mlp", "b.mlp"], "no one MoE module"),
    ],
)
def test_a_layer_is_attached_only_where_it_surely_belongs(names, paths, expected):
    model = torch.nn.ModuleDict({name: torch.nn.ModuleDict() for name in ("a", "b", "layer", "head")})
    for path in paths:
        model.set_submodule(path, stand_in())
    about = {"platform": "soft-moe", "inputs": [], "outputs": [], "parameters": {}}
    layers = [expertd_client.Layer(expertd_client.LayerInfo(name=name, **about), None) for name in names]
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            attach(model, layers)
    else:
        modules = attach(model, layers).named_modules()
        assert {path: one.layer.info.name for path, one in modules if isinstance(one, Twin)} == expected


def test_twins_keep_each_librarys_return_shape_and_refuse_a_backward_pass(server):
    st, tutel, scatter = (CASES[name] for name in ("stmoe-block", "tutel-multi-gate", "scattermoe-mlp"))
    block = st_moe_pytorch.SparseMoEBlock(st_moe_pytorch.MoE(16, 4), add_ff_before=True, add_ff_after=True)
    block.load_state_dict(st.state())
    inner = torch.nn.ModuleDict({st.name: block, tutel.name: stand_in(), scatter.name: stand_in()})
    model, expected = torch.nn.ModuleDict({"module": inner}).eval(), block.eval()(st.io["input"])
    with pytest.raises(ValueError, match="no one MoE module for scattermoe-glumlp-bias"):
        server.sdk.attach(model)
    assert inner[st.name] is block and server.sdk.attach(model, list(inner)) is model
    assert not list(model.parameters())

    result = inner[st.name](st.io["input"])
    assert result._fields == expected._fields and distance(result.outputs, expected.outputs.detach()) <= 1e-4
    y = inner[tutel.name](tutel.io["input"], **tutel.about["forward_args"])
    assert y.l_aux == 0 and distance(y.detach(), tutel.io["output"]) <= 1e-4
    with pytest.raises(RuntimeError, match="inference only"):
        y.add_(1).sum().backward()
    y = inner[scatter.name](scatter.io["input"], scatter.io["expert_p"], scatter.io["expert_idxs"])
    assert distance(y, scatter.io["output"]) <= 1e-4


def test_rank_files_are_served_with_offload_and_through_a_crash_of_each_process():
    case = CASES["tutel-4rank-split-experts"]
    settings = [f"--set={setting}" for setting in case.settings]
    with Server(case.folder / "rank-*-of-4.pt", *settings, "--workers=1", "--expert-memory=4KiB") as server:
        layer, x = server.ready().sdk.layer(), case.io["input"]
        assert "assuming normalize_gate=true" in server.output and "/v2/models/layer (tutel)" in server.output
        first = layer(x)
        assert all(distance(layer(one), expected) <= 1e-4 for one, expected in case.calls())
        assert server.sdk.cluster().workers[0].misses
        for kind in ("workers", "routers"):
            psutil.Process(getattr(server.sdk.cluster(), kind)[0].pid).kill()
            assert layer(x).equal(first)


def test_the_vit_example_matches_its_local_model(tmp_path):
    example = runpy.run_path(str(Path(__file__).parent.parent.parent / "examples/vit.py"))
    example["save"](tmp_path / "vit.pt")
    with Server(tmp_path / "vit.pt", "--workers=0") as server:
        local, remote = example["compare"](tmp_path / "vit.pt", server.ready().url)
        assert distance(remote, local) <= 1e-4 and server.router().layer_calls == 2
