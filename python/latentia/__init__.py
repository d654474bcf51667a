"""Multi-head Latent Attention for LLM inference."""

from latentia import _old_pickles
from latentia._core import Error, PagePool, PoolFull, Window
from latentia._layers.layer import Layer
from latentia._layers.model import Model
from latentia._layers.phase_timer import PhaseTimer
from latentia._layers.step import Step
from latentia._layers.step_buffers import step_workspace_bytes
from latentia._layers.window_layer import WindowLayer
from latentia._layers.window_step import LayerCache, WindowStep
from latentia._ops.attention import Attention, merge, workspace_bytes
from latentia._ops.compressor import Compressor, list_compressed, list_window, rotate
from latentia._ops.config import Config, IndexerConfig
from latentia._ops.dispatch import KernelCheck, KernelReport, explain
from latentia._ops.indexer import Indexer
from latentia._runtime.executor import StepInputs
from latentia._runtime.prefix_keys import prefix_keys
from latentia._runtime.runtime import Runtime
from latentia._runtime.shapes import Request, SkippedWarmUp, WindowRequest
from latentia._runtime.sizing import Budget, CacheSize, PoolSize, size_cache

_old_pickles.register_moved_modules()

__version__ = "0.2.0"

__all__ = [
    "Attention",
    "Budget",
    "CacheSize",
    "Compressor",
    "Config",
    "Error",
    "Indexer",
    "IndexerConfig",
    "KernelCheck",
    "KernelReport",
    "Layer",
    "LayerCache",
    "Model",
    "PagePool",
    "PhaseTimer",
    "PoolFull",
    "PoolSize",
    "Request",
    "Runtime",
    "SkippedWarmUp",
    "Step",
    "StepInputs",
    "Window",
    "WindowLayer",
    "WindowRequest",
    "WindowStep",
    "explain",
    "list_compressed",
    "list_window",
    "merge",
    "prefix_keys",
    "rotate",
    "size_cache",
    "step_workspace_bytes",
    "workspace_bytes",
]
