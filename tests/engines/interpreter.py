"""Makes Triton's interpreter agree with a GPU where the engines' kernels depend on it."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def mend_interpreter():
    builder = interpreter.InterpreterBuilder
    builder.create_masked_load = _with_boolean_mask(builder.create_masked_load, 1)
    builder.create_masked_store = _with_boolean_mask(builder.create_masked_store, 2)
    interpreter._convert_float = _with_exact_fp8(interpreter._convert_float)
    # vLLM counts these in a kernel that it launches through the result of its first launch.
    interpreter.InterpretedFunction.constexprs = property(
        lambda kernel: interpreter.GridExecutor(kernel.fn, kernel.arg_names, ()).constexprs
    )


def _with_boolean_mask(function, position):
    """The interpreter turns `mask & True` into integers, and then refuses them as a mask."""

    def call(builder, *arguments):
        arguments[position].data = arguments[position].data.astype(bool)
        return function(builder, *arguments)

    return call


def _with_exact_fp8(convert):
    """The interpreter loses the carry when it rounds up to the next power of two."""

    def call(values, source, target, rounding):
        if (source, target) != (tl.float32, tl.float8e4nv):
            return convert(values, source, target, rounding)
        exact = torch.from_numpy(np.array(values)).clamp(-448, 448).to(torch.float8_e4m3fn)
        return exact.view(torch.uint8).numpy()

    return call
