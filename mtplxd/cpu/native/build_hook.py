"""Builds the native kernels on Linux. Without a working compiler the install goes on without."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path(__file__).parent
LIBRARY = f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
# Contraction is off because it could differ between kernels for different numbers of rows.
FLAGS = "-std=c++20 -fPIC -fvisibility=hidden -fno-strict-aliasing -ffp-contract=off -DNDEBUG"
AVX2 = "-mavx2 -mfma -mf16c"
VARIANTS = {
    "x86_64": {
        "avx2": AVX2,
        "avxvnni": f"{AVX2} -mavxvnni",
        "avx512": f"{AVX2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni",
    },
    "aarch64": {"neon": "-DWITH_NEON", "dotprod": "-DWITH_NEON -march=armv8.2-a+dotprod"},
}


def build(folder: Path) -> Path:
    """Compile the extension in `folder`. The processor's variant is chosen at run time."""
    mlx = Path(str(distribution("mlx-cpu").locate_file("mlx")))
    nanobind = Path(str(distribution("nanobind").locate_file("nanobind")))
    compiler = shlex.split(os.environ.get("CXX") or shutil.which("c++") or "g++")
    includes = [mlx / "include", nanobind / "include", nanobind / "ext/robin_map/include"]
    includes.append(Path(sysconfig.get_path("include")))
    common = [*compiler, *FLAGS.split(), "-DNB_DOMAIN=mlx", *(f"-I{path}" for path in includes)]

    variants = {"portable": ""} | VARIANTS.get(platform.machine(), {})
    units = {name: [SOURCES / f"{name}.cpp", "-O3"] for name in ("functions", "ops", "blocks")}
    for name in ("weights", "stack", "export", "module"):
        units[name] = [SOURCES / f"{name}.cpp", "-O2"]
    units["nanobind"] = [nanobind / "src/nb_combined.cpp", "-O1"]
    for name, flags in variants.items():
        units[name] = [SOURCES / "kernels.cpp", "-O3", f"-DVARIANT={name}", *flags.split()]

    def run(*arguments: object) -> None:
        subprocess.run([*common, *map(str, arguments)], check=True, capture_output=True, text=True)

    objects = {name: folder / f"{name}.o" for name in units}

    def compile_unit(name: str) -> None:
        try:
            run(*units[name], "-c", "-o", objects[name])
        except subprocess.CalledProcessError:
            if name != "avxvnni":  # Assemblers before binutils 2.36 lack it, and avx2 stands in.
                raise
            del objects[name]

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_unit, units))
    link = [f"-L{mlx / 'lib'}", "-lmlx", "-pthread", "-Wl,-rpath,$ORIGIN/../../mlx/lib"]
    run("-shared", *objects.values(), *link, "-o", folder / LIBRARY)
    return folder / LIBRARY


class NativeKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        if sys.platform != "linux":
            return
        in_checkout = SOURCES.parent / LIBRARY
        if version == "editable":
            in_checkout.unlink(missing_ok=True)
        try:
            library = build(Path(self.scratch.name))
        except (OSError, subprocess.CalledProcessError) as error:
            detail = getattr(error, "stderr", None) or error
            self.app.display_warning(f"mtplxd will run without its native CPU kernels: {detail}")
            return
        if version == "editable":
            shutil.copy(library, in_checkout)
        else:
            build_data["force_include"][str(library)] = f"mtplxd/cpu/{LIBRARY}"
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
