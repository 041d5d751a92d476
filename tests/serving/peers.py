"""Other servers, which cannot share an environment with Triton's client, and NVIDIA's load generator."""

import platform
import subprocess
import sys

from tensorbind.cache import cache_root
from tests.support.environments import peer_python, uv


def kserve_python():
    return peer_python("kserve", ["kserve==0.21.0", "onnxruntime", "tokenizers<1"])


def mlserver_python():
    return peer_python("mlserver", ["mlserver==1.7.1", "uvloop<0.22", "onnxruntime", "tokenizers<1"])


def perf_analyzer():
    """The command of NVIDIA's load generator. Where glibc is too old for it, it runs on conda-forge's."""
    folder, machine = cache_root() / "peers" / "perf-analyzer-2.60", platform.machine()
    program, newer = folder / "perf_analyzer/bin/perf_analyzer", folder / "glibc"
    if not program.exists():
        wheel = ["--python-platform", f"{machine}-manylinux_2_38", "--no-deps", "perf-analyzer==2.60.0"]
        uv("pip", "install", "--python", sys.executable, "--target", folder, *wheel)
    if tuple(map(int, platform.libc_ver()[1].split("."))) >= (2, 38):
        return [program]
    if not newer.exists():
        packages = f"sysroot_linux-{machine.removeprefix('x86_')}=2.39", "libstdcxx"
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", newer, "-c", "conda-forge", *packages], check=True
        )
    libraries = newer / f"{machine}-conda-linux-gnu/sysroot/lib64"
    path = f"{libraries}:{newer}/lib:/lib/{machine}-linux-gnu"
    return [next(libraries.glob("ld-linux-*")), "--library-path", path, program]
