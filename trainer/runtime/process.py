"""The start and the end of a rank's process."""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

from trainer.errors import InputError, RunError
from trainer.telemetry.events import Events

#: torch, vLLM and transformers read these when they are imported.
DEFAULTS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
    "TOKENIZERS_PARALLELISM": "true",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",  # its buffers would stay on the GPU while the engine sleeps
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",  # so would its workspace
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it compiles with nvcc at every start on a new machine
    "NCCL_CUMEM_ENABLE": "0",
    "GOMP_SPINCOUNT": "5000",  # threads that spin for longer run ten times slower on a busy host
}


def prepare_process() -> None:
    """Set the variables that torch, vLLM and transformers read at import, so call it before then."""
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the engine takes its weights from this process
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        # Token counts differ in every micro-batch, which fragments fixed segments.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    warnings.filterwarnings("ignore", category=FutureWarning, module="vllm")
    log = logging.getLogger("trainer")
    if not log.handlers:  # a program may call this before ``run_rank`` does
        log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    log.propagate = False


def run_rank(main: Callable[[Events], int]) -> NoReturn:
    """Run ``main``, report how it ended, and exit."""
    prepare_process()
    events = Events()
    try:
        status = main(events)
    except (InputError, RunError) as error:
        if not events.supervised:
            print(f"Error: {error}", file=sys.stderr)
        events.failure(error)
        status = error.exit_status
    except KeyboardInterrupt:
        status = 1
    except Exception as error:
        traceback.print_exc()
        events.failure(error)
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # An orderly exit would wait for peers that may be stuck in a collective, and can crash in vLLM's pool.
    os._exit(status)
