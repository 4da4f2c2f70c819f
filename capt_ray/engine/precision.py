"""Tests whether a model is accurate in bfloat16. Some are not: pythia-70m's losses have an error of two nats."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from capt_ray.engine.backbone import Backbone
from capt_ray.engine.hardware import Hardware
from capt_ray.engine.model_source import ModelSource

SAMPLE_TEXT = (
    "I am looking for something to watch on Friday with my sister, who is 12 and does not like horror. "
    "Last week we enjoyed a slow western from 1969, mostly for the music. Could you suggest two or three "
    "films, and say in a sentence why each one might suit us? Nothing longer than two hours, please."
)
# In nats per token, or relative to the spread of the hidden states. Accurate models stay below about 0.04 on both.
MAX_ERROR = 0.05
# A model with a larger hidden size may not fit in memory in float32, even for this test.
MAX_TESTED_HIDDEN_SIZE = 2048


def is_bfloat16_accurate(source: ModelSource, hardware: Hardware, needs_head: bool) -> bool:
    config = source.config
    if config.dtype == torch.bfloat16 or config.get_text_config().hidden_size > MAX_TESTED_HIDDEN_SIZE:
        return True
    tokens = np.array(source.load_tokenizer()(SAMPLE_TEXT)["input_ids"][:64], np.int32)
    reference, approximation = (
        _compute_outputs(source, replace(hardware, dtype=dtype, attention="blocks"), needs_head, tokens)
        for dtype in (torch.float32, torch.bfloat16)
    )
    if needs_head:
        error = (reference - approximation).abs().mean()
    else:
        error = (reference - approximation).norm() / (reference - reference.mean(0)).norm()
    return bool(error < MAX_ERROR)


@torch.no_grad()
def _compute_outputs(source: ModelSource, hardware: Hardware, needs_head: bool, tokens: np.ndarray) -> Tensor:
    """Return the token losses if `needs_head` is true, else the hidden states."""
    backbone = Backbone(source, hardware, hardware.dtype, needs_head)
    batch = next(backbone.iter_batches([tokens[:-1]]))
    return (
        backbone.compute_token_losses(batch, batch.paths[0], tokens[1:])
        if needs_head
        else backbone.compute_hidden_states(batch).float()
    )
