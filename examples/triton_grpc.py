"""Calls a single layer over gRPC with NVIDIA's client. It needs `pip install tritonclient`, and no torch.

python examples/vit.py save vit.pt
expertd serve vit.pt --grpc-port 8001
python examples/triton_grpc.py blocks.1.moe --address 127.0.0.1:8001
"""

import argparse
import os
import sys

import numpy as np
import tritonclient.grpc as triton


def call(address: str, layer: str, key: str | None) -> np.ndarray:
    """The layer's output for two random sequences of 64 tokens."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    with triton.InferenceServerClient(address) as client:
        width = client.get_model_metadata(layer, headers=headers).inputs[0].shape[-1]
        x = np.random.default_rng(0).standard_normal((2, 64, width), np.float32)
        tensor = triton.InferInput("input", x.shape, "FP32").set_data_from_numpy(x)
        return client.infer(layer, [tensor], parameters={"seed": 0}, headers=headers).as_numpy("output")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("layer")
    parser.add_argument("--address", default="127.0.0.1:8001")
    arguments = parser.parse_args()
    try:
        y = call(arguments.address, arguments.layer, os.environ.get("EXPERTD_API_KEY"))
    except triton.InferenceServerException as error:
        sys.exit(f"error: {error}")
    print(f"output {y.shape}, of mean {y.mean():.4f} and deviation {y.std():.4f}")
