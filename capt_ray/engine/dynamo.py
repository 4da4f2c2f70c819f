"""`torch.compile` with a recompile limit that covers the engine's graph variants."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Beyond the default of 8, a function runs uncompiled, and flex_attention then materialises a dense score matrix.
RECOMPILE_LIMIT = 64


def compile_function(function: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    """Return `torch.compile(function, **options)` with `RECOMPILE_LIMIT`."""
    if "recompile_limit" in inspect.signature(torch.compile).parameters:
        return torch.compile(function, recompile_limit=RECOMPILE_LIMIT, **options)  # type: ignore[call-overload]
    # torch 2.11, on which the GPU checks also run, has only the global option.
    with_limit = torch.compiler.config.patch(recompile_limit=RECOMPILE_LIMIT)  # type: ignore[attr-defined]
    return with_limit(torch.compile(function, **options))
