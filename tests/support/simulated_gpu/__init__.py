"""Builds a Python environment in which the CPU build of torch has one CUDA device.

Dispatch, copies between devices, autograd's device thread, autocast, GradScaler, and the autograd nodes of cuDNN's
RNNs and of fused attention are the real ones. The arithmetic and the random numbers are the CPU's. There is no
NCCL, second device, TF32 or Triton. With SIMULATED_GPU_NO_FLOAT64 set, the device refuses float64, as MPS does.
"""

import hashlib
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import torch
from filelock import FileLock

_HERE = Path(__file__).parent
_KERNELS = _HERE / "device.cpp"
_MODULES = (_HERE / "simulated_device.py", _HERE / "simulated_cudnn.py")
_TORCH = "2.13."  # the kernels use its C++ internals


def obstacle():
    """Why it cannot be built here. Empty if it can."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the simulated GPU needs Linux and g++"
    if not torch.__version__.startswith(_TORCH) or torch.version.cuda or torch.version.hip:
        return f"the simulated GPU needs the CPU build of torch {_TORCH}x"
    return ""


def python_in(cache):
    """The environment's Python. It sees the packages of the present one, and is built once."""
    folder = cache / _fingerprint()
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not (folder / "complete").exists():
            _build(folder)
            (folder / "complete").touch()
    return str(folder / "bin" / "python")


def _fingerprint():
    digest = hashlib.sha256(f"{sys.prefix} {sys.version} {torch.__version__}".encode())
    for file in (Path(__file__), _KERNELS, *_MODULES):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def _build(folder):
    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    _compile(packages / "simulated_device_kernels.so")
    for module in _MODULES:
        shutil.copy(module, packages)
    lines = [f"import site; site.addsitedir({outer!r})" for outer in site.getsitepackages()]
    lines.append("import simulated_device")
    (packages / "simulated_device.pth").write_text("\n".join(lines) + "\n")


def _compile(library):
    installed = Path(torch.__file__).parent
    compiling = ["-std=c++20", "-O1", "-fPIC", f"-I{installed / 'include'}"]
    linking = ["-shared", f"-L{installed / 'lib'}", f"-Wl,-rpath,{installed / 'lib'}", "-ltorch_cpu", "-lc10"]
    subprocess.run(["g++", *compiling, _KERNELS, *linking, "-o", library], check=True)
