"""Finding the function of a registry's entry: among the trainer's own, or in the user's file."""

import sys
from collections.abc import Callable
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from trainer.errors import InputError
from trainer.specs.algorithms import EstimatorSpec, PolicyLossSpec


@cache
def function_of(spec: EstimatorSpec | PolicyLossSpec) -> Callable[..., Any]:
    """The entry's function. Raises ``InputError`` if the user's file does not provide it."""
    if spec.file is None:
        return resolve_name(spec.function)
    function = getattr(_user_module(spec.file), spec.function, None)
    if not callable(function):
        raise InputError(f"The file {spec.file} has no function {spec.function}.")
    return function


@cache
def _user_module(file: str) -> ModuleType:
    """Run the file once. Like a reward file, it may import from its folder and the working directory."""
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"The file {file} does not exist.")
    sys.path += [str(path.parent), str(Path.cwd())]
    loader = SourceFileLoader(f"user_algorithm_{_user_module.cache_info().currsize}", str(path))
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)  # dataclasses look their module up there
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"The file {file} does not import: {type(error).__name__}: {error}") from error
    return module
