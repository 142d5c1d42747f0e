"""Memory that is not in the trainer's tensors, and so cannot be derived from its code. In bytes."""

from trainer.units import GIB

#: The share of a card that is kept free by default, for fragmentation and for other processes.
HEADROOM = 0.05

#: The CUDA context, the kernels loaded into it, and the workspaces of cuBLAS and NCCL.
CUDA_RUNTIME = 1.3 * GIB
#: What vLLM keeps outside its pool, asleep or awake: input buffers and its own kernels.
ENGINE_BUFFERS = 0.15 * GIB
#: vLLM's captured decoding graphs, which stay on the card while it sleeps.
CUDA_GRAPHS = 0.3 * GIB

#: The resident size of a rank before it builds a model: Python, torch and transformers.
CPU_PROCESS = 0.4 * GIB
#: The same with the CUDA libraries mapped.
GPU_PROCESS = 2.0 * GIB
#: What importing and starting vLLM adds to it.
ENGINE_PROCESS = 2.0 * GIB
