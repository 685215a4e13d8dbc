"""Writes what toolchain.cmake needs to know about the installed torch to the CMake file that it is given."""

import sys
from pathlib import Path

import torch

gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
if torch.version.hip:
    backend, architectures = "HIP", {gpu.gcnArchName.partition(":")[0] for gpu in gpus}
else:
    backend, architectures = (
        "CUDA" if torch.version.cuda else "HOST",
        {f"{gpu.major}{gpu.minor}" for gpu in gpus},
    )
Path(sys.argv[1]).write_text(
    f"set(TORCH_BACKEND {backend})\n"
    f"set(TORCH_ARCHITECTURES {' '.join(sorted(architectures))})\n"
    f"set(TORCH_LIBRARIES [==[{Path(torch.__file__).parent / 'lib'}]==])\n"
)
