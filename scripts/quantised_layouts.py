"""Writes the tests' fixture of one matrix in each quantised layout, packed and decoded by its library.

It needs compressed-tensors, nvidia-modelopt and gptqmodel, which the tests do not. A case's tensors are named
`CASE/...`, and the file's metadata has its `quantization_config`.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
from gptqmodel.quantization import QuantizeConfig
from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from modelopt.torch import quantization as modelopt
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import from_quantized_weight
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file

ROWS, COLUMNS, GROUP = 32, 96, 32
OUTPUT = Path(__file__).parent.parent / "tests/data/quantised-layouts.safetensors"


def compressed(format, block, **arguments):
    """`block` is the rows and columns that share a scale."""
    weights, weight = QuantizationArgs(**arguments), torch.randn(ROWS, COLUMNS) + torch.randn(ROWS, 1)
    blocks = weight.reshape(ROWS // block[0], block[0], -1, block[1])
    state = {"weight": weight}
    if format.startswith("nvfp4"):
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    parameters = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), weights, state.get("weight_global_scale")
    )
    state["weight_scale"], state["weight_zero_point"] = (
        one.reshape(1) if weights.strategy == "tensor" else one for one in parameters
    )
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = BaseCompressor.get_value_from_registry(format)
    packed = compressor.compress(state, scheme)
    config = {"quant_method": "compressed-tensors", "format": format}
    config["config_groups"] = {"group_0": scheme.model_dump(mode="json")}
    return config, packed, compressor.decompress(packed, scheme)["weight"]


def exported(recipe):
    """ModelOpt exports only whole models. This is the down projection of one."""
    sizes = {"hidden_size": ROWS, "intermediate_size": COLUMNS, "num_attention_heads": 1, "vocab_size": 8}
    config = transformers.LlamaConfig(num_hidden_layers=1, architectures=["LlamaForCausalLM"], **sizes)
    model = transformers.LlamaForCausalLM(config)
    modelopt.quantize(model, recipe, lambda model: model(torch.arange(8)[None]))
    with tempfile.TemporaryDirectory() as folder:
        export_hf_checkpoint(model, export_dir=folder)
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
        tensors = load_file(f"{folder}/model.safetensors")
    packed = {name.rpartition(".")[2]: one.clone() for name, one in tensors.items() if "down_proj" in name}
    values, scale, like = (
        packed["weight"],
        packed["weight_scale"],
        (torch.Size([ROWS, COLUMNS]), torch.float32),
    )
    match config["quant_algo"]:
        case "NVFP4":
            decoded = NVFP4QTensor(*like, values).dequantize(
                scale=scale, double_scale=packed["weight_scale_2"], block_sizes={-1: 16}
            )
        case "MXFP4":
            decoded = MXFP4QTensor(*like, values).dequantize(scale=scale.reshape(-1, 1), block_sizes={-1: 32})
        case "FP8_PB_WO":
            decoded = FP8QTensor(*like, values).dequantize(
                scale=scale.squeeze(), block_sizes={-1: 16, -2: 16}
            )
        case "W8A16":
            decoded = from_quantized_weight(values, scale, "int8_wo", torch.float32)
        case _:
            decoded = FP8QTensor(*like, values).dequantize(scale=scale.reshape(-1, 1))
    return config, packed, decoded


def grouped(method, bits, *, symmetric=False):
    """The zero points take every value, 0 included."""
    groups = torch.arange(COLUMNS, dtype=torch.int32) // GROUP
    scales = (torch.rand(ROWS, COLUMNS // GROUP) / 8 + 0.01).half().float()
    zeros = torch.full_like(scales, 1 << bits - 1) if symmetric else torch.randint_like(scales, 1 << bits)
    zeros[0, 0] = zeros[0, 0] if symmetric else 0
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    linear.weight.data = (torch.randint(1 << bits, (ROWS, COLUMNS)) - zeros[:, groups]) * scales[:, groups]
    options = {"bits": bits, "group_size": GROUP, "sym": symmetric, "desc_act": False}
    kind = AwqTorchLinear if method == "awq" else TorchLinear
    module = kind(in_features=COLUMNS, out_features=ROWS, bias=False, register_buffers=True, **options)
    if method == "awq":
        module.pack(linear, scales, zeros)
        decoded = dequantize_gemm(module.qweight, module.qzeros, module.scales, bits, GROUP)
        config = QuantizeConfig(method="awq", format="gemm", **options)
    else:
        module.pack_original(linear, scales, zeros, groups)
        decoded, config = module.dequantize_weight(), QuantizeConfig(format=method, **options)
        if method == "gptq":
            convert_gptq_v2_to_v1_format_module(module, config)
    config = {key: value for key, value in config.to_dict().items() if key != "meta"}
    return config, module.state_dict(), decoded.T


def cases():
    in_groups = {"strategy": "group", "group_size": GROUP}
    for bits in (4, 8):
        for kind, symmetric in (("symmetric", True), ("asymmetric", False)):
            arguments = {"num_bits": bits, "symmetric": symmetric, **in_groups}
            yield f"compressed-w{bits}a16-{kind}", compressed("pack-quantized", (1, GROUP), **arguments)
        yield f"gptq-{bits}-symmetric", grouped("gptq", bits, symmetric=True)
        yield f"gptq-{bits}-v1", grouped("gptq", bits)
        yield f"gptq-{bits}-v2", grouped("gptq_v2", bits)
    yield "awq", grouped("awq", 4)
    yield "awq-symmetric", grouped("awq", 4, symmetric=True)

    whole, row = (ROWS, COLUMNS), (1, COLUMNS)
    uneven = {"num_bits": 4, "symmetric": False}
    yield "compressed-w4a16-tensor", compressed("pack-quantized", whole, strategy="tensor", **uneven)
    yield "compressed-w4a16-channel", compressed("pack-quantized", row, strategy="channel", **uneven)
    yield "compressed-int8", compressed("int-quantized", row, strategy="channel", symmetric=False)
    for strategy, block in {"tensor": whole, "channel": row, "block": (8, 16)}.items():
        arguments = {"strategy": strategy, "block_structure": list(block) if strategy == "block" else None}
        yield f"compressed-fp8-{strategy}", compressed("float-quantized", block, type="float", **arguments)
    floats = {"type": "float", "num_bits": 4}
    nvfp4 = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
    yield "compressed-nvfp4", compressed("nvfp4-pack-quantized", (1, 16), **floats, **nvfp4)
    mxfp4 = {"scale_dtype": torch.uint8, **in_groups}
    yield "compressed-mxfp4", compressed("mxfp4-pack-quantized", (1, 32), **floats, **mxfp4)

    yield "modelopt-nvfp4", exported(modelopt.NVFP4_DEFAULT_CFG)
    yield "modelopt-mxfp4", exported(modelopt.MXFP4_DEFAULT_CFG)
    yield "modelopt-int8", exported(modelopt.INT8_WEIGHT_ONLY_CFG)
    yield "modelopt-fp8-tensor", exported(modelopt.FP8_DEFAULT_CFG)
    yield "modelopt-fp8-channel", exported(modelopt.FP8_PER_CHANNEL_PER_TOKEN_CFG)
    blocks = {"num_bits": (4, 3), "block_sizes": {-1: 16, -2: 16}}
    recipe = modelopt.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG
    entries = [*recipe["quant_cfg"], {"quantizer_name": "*proj.weight_quantizer", "cfg": blocks}]
    yield "modelopt-fp8-block", exported(recipe | {"quant_cfg": entries})


def main():
    torch.manual_seed(0)
    tensors, configs = {}, {}
    for case, (config, packed, decoded) in cases():
        configs[case] = json.dumps(config)
        tensors |= {
            f"{case}/{name}": one.contiguous() for name, one in (packed | {"decoded": decoded}).items()
        }
    save_file(tensors, OUTPUT, configs)


if __name__ == "__main__":
    main()
