"""Checking that this node can run a job on its GPUs, before any worker starts and without importing torch."""

import logging
import os
import runpy
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from trainer.config.roles import engine_spec, roles
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.units import GIB
from tuner import hardware

log = logging.getLogger(__name__)

_SHARED_MEMORY = Path("/dev/shm")
#: What NCCL's manual asks of a container. Docker gives 64 MiB by default.
_NCCL_SHARED_BYTES = GIB
#: The first driver for each major version of CUDA.
_FIRST_DRIVERS = {12: 525, 13: 580}


def check_node(config: Config, *, emulate: bool) -> None:
    """Raise one ``InputError`` that lists all that this node lacks."""
    if config.trainer.device == "cpu":
        return
    gpus = 1 if emulate else config.trainer.n_gpus_per_node
    if hardware.uses_mig(gpus):
        raise InputError(
            "This GPU is partitioned with MIG, which is not supported: NCCL cannot connect MIG instances, "
            "and their memory cannot be measured. Choose whole GPUs with CUDA_VISIBLE_DEVICES."
        )
    if (visible := hardware.count_gpus()) < gpus:
        raise InputError(_too_few_gpus(config.trainer.n_gpus_per_node, visible))
    if problems := [*_driver_problems(), *(_triton_problems() if _uses_triton(config) else [])]:
        raise InputError("\n".join(problems))
    if gpus > 1 and (free := _shared_memory_free()) < 0.9 * _NCCL_SHARED_BYTES:
        log.warning(
            "Warning: %s has %d MiB free, which may be too little for NCCL between %d GPUs. Give the "
            "container 1 GiB or more, with Docker's --shm-size=1g or --ipc=host.",
            *(_SHARED_MEMORY, free >> 20, gpus),
        )


def _too_few_gpus(asked: int, visible: int) -> str:
    return (
        f"The job asks for {asked} GPU{'s' * (asked > 1)} (--gpus, trainer.n_gpus_per_node), "
        f"and this machine shows {visible or 'none'}.\n"
        "That is the number on each node: for several nodes, set trainer.nnodes. With one GPU, --emulate "
        "runs rank 0 of them all. With none, `tuner plan` estimates the memory, and --device cpu runs the "
        "ranks on the CPU."
    )


def _driver_problems() -> list[str]:
    """Check that the driver supports torch's major version of CUDA. Any minor version will do."""
    spec = find_spec("torch")
    assert spec is not None and spec.origin is not None
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    if build["cuda"] is None:
        return [
            f"torch {build['__version__']} is built without CUDA. Install a CUDA build, or use --device cpu."
        ]
    needed, offered = int(build["cuda"].partition(".")[0]), hardware.driver_cuda_version()
    if offered is None or offered[0] >= needed:
        return []
    driver = f"driver {_FIRST_DRIVERS[needed]} or later" if needed in _FIRST_DRIVERS else "a newer driver"
    return [
        f"torch {build['__version__']} is built for CUDA {build['cuda']}, and the NVIDIA driver supports "
        f"only CUDA {offered[0]}.{offered[1]}. Install {driver}, or builds of torch and vLLM for CUDA "
        f"{offered[0]}."
    ]


def _uses_triton(config: Config) -> bool:
    fused = any(role.model.use_liger or role.model.use_fused_kernels for role in roles(config).values())
    return find_spec("triton") is not None and (fused or engine_spec(config).uses_triton)


def _triton_problems() -> list[str]:
    """Check for the C compiler and headers that Triton needs at run time, looking where Triton does."""
    problems = []
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        problems.append(
            f"Triton needs a C compiler, and {' or '.join(compilers)} was not found. Install gcc, or name "
            "a compiler in the variable CC."
        )
    headers = Path(sysconfig.get_path("include", "posix_prefix"))
    if not (headers / "Python.h").is_file():
        problems.append(
            f"Triton needs Python's headers, and {headers} has no Python.h. Install them: on Debian and "
            f"Ubuntu the package is python{sysconfig.get_python_version()}-dev."
        )
    return problems


def _shared_memory_free() -> int:
    return shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else 0
