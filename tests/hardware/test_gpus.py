"""Finding GPUs, through a small library that stands in for NVIDIA's driver."""

import ctypes.util
import json
import os
import subprocess
import sys

import pytest

from expertd.hardware import gpus
from expertd.hardware.gpus import Gpu

# Eight cards, of which a later one is faster. As NVIDIA's does, it numbers those that the variable lists.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int cards[8] = {0, 1, 2, 3, 4, 5, 6, 7}, count = 8;
int cuInit(unsigned flags) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible) count = sscanf(visible, "%d,%d,%d", cards, cards + 1, cards + 2);
  return count > 0 ? 0 : 100;
}
int cuGetErrorName(int status, const char** out) { *out = "CUDA_ERROR_NO_DEVICE"; return 0; }
int cuDeviceGetCount(int* out) { *out = count; return 0; }
int cuDeviceGet(int* out, int index) { *out = cards[index]; return 0; }
int cuDeviceGetName(char* out, int size, int card) { snprintf(out, size, "card %d", card); return 0; }
int cuDeviceGetUuid_v2(char* out, int card) { memset(out, card, 16); return 0; }
int cuDeviceTotalMem_v2(size_t* out, int card) { *out = 80ul << 30; return 0; }
int cuDeviceGetAttribute(int* out, int which, int card) {
  *out = which == 36 ? 2000000 + card : which == 37 ? 5120 : which == 75 ? 9 : which == 16 ? 132 : 0;
  return 0;
}
"""


needs_no_driver = pytest.mark.skipif(
    bool(ctypes.util.find_library("cuda")) or gpus._MOUNTED_DRIVER.exists(), reason="a real driver is here"
)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """The folder that holds it."""
    folder = tmp_path_factory.mktemp("driver")
    for name, source in {"libcuda.so.1": DRIVER, "libnvidia-ml.so.1": "int version;"}.items():
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-xc", "-", "-o", folder / name]
        subprocess.run(command, input=source.encode(), check=True)
    return folder


def run(code, **variables):
    """In a new process, since a library stays loaded. None unsets a variable."""
    environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
    command = [sys.executable, "-c", f"from expertd.hardware import gpus, topology\nif True:{code}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    ("visible", "order"), [(None, [7, 6, 5, 4, 3, 2, 1, 0]), ("2,6,4", [6, 4, 2]), ("", [])]
)
def test_cuda_visible_devices_reaches_the_choice_through_the_driver(driver, visible, order):
    code = """
        import json
        found = {gpu.device: gpu for gpu in gpus.visible_gpus()}
        layout = topology.arrange(list(found.values()))
        print(json.dumps([found[device] for device in layout.devices if device != "cpu"]))"""
    output = run(code, LD_LIBRARY_PATH=driver, CUDA_VISIBLE_DEVICES=visible).stdout
    chosen = [Gpu(*fields) for fields in json.loads(output)]
    assert [(gpu.name, gpu.uuid) for gpu in chosen] == [(f"card {card}", f"0{card}" * 16) for card in order]
    assert all((gpu.memory, gpu.bandwidth // 10**9) == (80 << 30, 2560) for gpu in chosen)


@needs_no_driver
def test_a_mounted_driver_is_found_by_other_libraries_and_by_child_processes(driver):
    code = f"""
        import ctypes, pathlib, subprocess, sys
        gpus._MOUNTED_DRIVER = pathlib.Path("{driver}")
        assert len(gpus.visible_gpus()) == 8
        ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvidia-ml.so.1")
        subprocess.run([sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"], check=True)
        from triton.backends.nvidia.driver import libcuda_dirs
        assert libcuda_dirs() == ["{driver}"]"""
    run(code, LD_LIBRARY_PATH=None, CUDA_VISIBLE_DEVICES=None)


def test_a_driver_that_fails_is_quoted(driver):
    variables = {"CUDA_VISIBLE_DEVICES": "none", "NVIDIA_DRIVER_CAPABILITIES": "compute"}
    done = run(" assert not gpus.visible_gpus()", LD_LIBRARY_PATH=driver, **variables)
    assert "no GPU is used, since NVIDIA's driver reports CUDA_ERROR_NO_DEVICE" in done.stderr


@needs_no_driver
@pytest.mark.parametrize(
    ("variables", "has_device", "warns"),
    [
        ({}, False, False),
        ({}, True, True),
        ({"NVIDIA_DRIVER_CAPABILITIES": "compute"}, False, True),
        ({"NVIDIA_DRIVER_CAPABILITIES": "compute", "CUDA_VISIBLE_DEVICES": ""}, True, False),
    ],
)
def test_a_missing_driver_is_logged_where_a_gpu_is_expected(
    monkeypatch, caplog, tmp_path, variables, has_device, warns
):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(gpus, "_CONTROL_DEVICE", tmp_path if has_device else tmp_path / "absent")
    assert gpus.visible_gpus() == []
    assert ("driver cannot be loaded (libcuda.so.1" in caplog.text) == warns
