"""A pickle names the module of its class, so the modules of release 0.1.0 must still be found."""

import sys

from latentia._layers import model, phase_timer
from latentia._ops import config, dispatch
from latentia._runtime import sizing


def register_moved_modules() -> None:
    for module in (config, dispatch, model, phase_timer, sizing):
        sys.modules[f"latentia._{module.__name__.rpartition('.')[2]}"] = module
