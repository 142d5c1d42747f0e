"""Stands in for SGLang's compiled kernels, whose wheels are all for GPUs. ``.ci/sglang`` installs it.

SGLang imports them on a CPU too, and then computes with torch's own. Calling one is an error.
"""

import sys
from importlib.machinery import ModuleSpec

__path__ = []


class AbsentKernel:
    def __init__(self, name):
        self.name = name

    def __getattr__(self, name):
        return __getattr__(name)

    def __call__(self, *arguments, **options):
        raise NotImplementedError(f"SGLang called its compiled kernel {self.name}.")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return AbsentKernel(name)


class SubmoduleFinder:
    """Makes every submodule a stand-in too."""

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith(f"{__name__}.") else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(SubmoduleFinder())
