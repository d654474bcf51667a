"""Multi-head Latent Attention for LLM inference."""

from latentia._attention import Attention, merge, workspace_bytes
from latentia._config import Config
from latentia._core import Error
from latentia._dispatch import KernelReport, explain
from latentia._layer import Layer
from latentia._model import Model
from latentia._phase_timer import PhaseTimer
from latentia._step import Step
from latentia._step_buffers import step_workspace_bytes

__version__ = "0.1.0"

__all__ = [
    "Attention",
    "Config",
    "Error",
    "KernelReport",
    "Layer",
    "Model",
    "PhaseTimer",
    "Step",
    "explain",
    "merge",
    "step_workspace_bytes",
    "workspace_bytes",
]
