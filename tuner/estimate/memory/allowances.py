"""Memory that is not in the trainer's tensors, and so cannot be derived from its code. In bytes."""

from trainer.units import GIB

#: The CUDA context, the kernels loaded into it, and the workspaces of cuBLAS and NCCL.
CUDA_RUNTIME = 1.3 * GIB

#: The resident size of a rank before it builds a model: Python, torch and transformers.
CPU_PROCESS = 0.4 * GIB
#: The same with the CUDA libraries mapped.
GPU_PROCESS = 2.0 * GIB
