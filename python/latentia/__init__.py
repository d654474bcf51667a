"""Multi-head Latent Attention for LLM inference."""

from latentia._attention import Attention, merge, workspace_bytes
from latentia._config import Config
from latentia._core import Error
from latentia._dispatch import KernelReport, explain
from latentia._model import Model

__version__ = "0.1.0"

__all__ = [
    "Attention",
    "Config",
    "Error",
    "KernelReport",
    "Model",
    "explain",
    "merge",
    "workspace_bytes",
]
