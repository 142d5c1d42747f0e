"""Importing this module imports the user's reward file in its place.

That gives the file a name under which any Python process can find it, whatever the file is called. Pickle
needs such a name to hand one of the file's functions to a child process that was not forked.
"""

import os
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader

from trainer.rewards.calls import FILE_VARIABLE

if file := os.environ.get(FILE_VARIABLE):
    loader = SourceFileLoader(__name__, file)
    spec = spec_from_loader(__name__, loader)
    assert spec is not None
    sys.modules[__name__] = module_from_spec(spec)
    loader.exec_module(sys.modules[__name__])
