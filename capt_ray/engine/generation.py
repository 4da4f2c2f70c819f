"""Greedy decoding with transformers' generation loop and KV cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from capt_ray.engine.backbone import Backbone
from capt_ray.engine.packing import Tokens


def generate_tokens(
    backbone: Backbone, prompts: Sequence[Tokens], max_new_tokens: int, eos_token_id: int, vectors: Tensor | None = None
) -> Tensor:
    """Return the greedy continuations of `prompts`, of shape [len(prompts), max_new_tokens].

    Each continuation is padded with `eos_token_id` after its end. `backbone` must not be compiled.
    """
    batch_size = max(1, backbone.hardware.pack_tokens // max(map(len, prompts)))
    outputs = []
    for prompt_batch in batched(prompts, batch_size):
        padded_length = max(map(len, prompt_batch))
        tokens = np.stack([np.pad(prompt, (padded_length - len(prompt), 0)) for prompt in prompt_batch]).astype(
            np.int64
        )
        attention_mask = np.arange(padded_length) >= np.array(
            [[padded_length - len(prompt)] for prompt in prompt_batch]
        )
        with _use_eager_attention(backbone.transformer):
            generated = backbone.transformer.generate(
                inputs_embeds=backbone.embed_inputs(backbone.to_tensor(tokens), vectors),
                attention_mask=backbone.to_tensor(attention_mask).long(),
                max_new_tokens=max_new_tokens,
                min_new_tokens=3,  # an undertrained model would emit the EOS token first
                do_sample=False,
                use_cache=True,
                eos_token_id=eos_token_id,
                pad_token_id=eos_token_id,
            )
        outputs.append(pad(generated, (0, max_new_tokens - generated.shape[1]), value=eos_token_id))
    return torch.cat(outputs)


@contextmanager
def _use_eager_attention(model: PreTrainedModel) -> Iterator[None]:
    """Packed attention supports neither a KV cache nor a padding mask."""
    previous_implementation = model.config._attn_implementation  # transformers has no public getter
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(previous_implementation)
