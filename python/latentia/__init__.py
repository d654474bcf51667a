"""Multi-head Latent Attention for LLM inference."""

from latentia._config import Config
from latentia._core import Error
from latentia._model import Model

__version__ = "0.1.0"

__all__ = [
    "Config",
    "Error",
    "Model",
]
