"""llama.cpp as a peer, through its C API: its server returns neither a prompt's log-probabilities nor cached states."""

import tempfile

import gguf
import llama_cpp as api
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import LlamaForCausalLM

from benchmarks.implementations import PrefixCachePeer, load_transformers_model
from capt_ray.engine.hardware import Hardware
from capt_ray.engine.model_source import ModelSource
from capt_ray.engine.packing import get_common_prefix_length
from capt_ray.tasks.base import Task
from capt_ray.tasks.examples import Example


class LlamaCpp(PrefixCachePeer):
    """Runs on the CPU, one row at a time. The batch size is in tokens."""

    batch_sizes = (64, 256, 1024)

    def __init__(self, source: ModelSource, task: Task, hardware: Hardware):
        super().__init__(source, task, hardware)
        load_transformers_model.cache_clear()  # the model is modified and then freed, so it must not be shared
        self.config = self.model.config
        self.max_length = task.max_length
        self.embeddings = None if self.is_text else self.model.get_input_embeddings().weight.detach().clone()
        if not self.is_text:
            # llama.cpp runs the output head for every state that it returns. Embedding inputs need no vocabulary.
            self.model.resize_token_embeddings(1)
        api.llama_backend_init()
        with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
            write_gguf(self.model, file.name)
            self.llama_model = api.llama_model_load_from_file(file.name.encode(), api.llama_model_default_params())
        self.model = torch.nn.Identity()
        self.batch = api.llama_batch_init(self.max_length, 0 if self.is_text else self.config.hidden_size, 1)
        self.context = None
        self.batch_size = None

    def __del__(self) -> None:
        api.llama_free(self.context)
        api.llama_model_free(self.llama_model)

    def run_sorted_examples(self, examples: list[Example], batch_size: int) -> Tensor:
        if batch_size != self.batch_size:
            self._create_context(batch_size)
        cached_tokens = np.empty(0, np.int32)
        states = torch.empty(0, self.config.hidden_size)
        outputs = []
        for example in examples:
            reused_length = min(
                [get_common_prefix_length(cached_tokens, example.tokens), *example.scored_positions[:1]]
            )
            api.llama_memory_seq_rm(api.llama_get_memory(self.context), 0, reused_length, -1)
            cached_tokens = example.tokens
            states = states[:reused_length]
            if self.is_text:
                self._decode_tokens(example.tokens, reused_length, set(example.scored_positions))
                logits = _view_as_tensor(
                    api.llama_get_logits(self.context), len(example.scored_positions), self.config.vocab_size
                )
                outputs.append(cross_entropy(logits, self.to_long_tensor(example.labels)))
                continue
            if new_token_count := len(example.tokens) - reused_length:
                self._decode_tokens(example.tokens, reused_length, set(range(reused_length, len(example.tokens))))
                new_states = _view_as_tensor(api.llama_get_embeddings(self.context), new_token_count, states.shape[1])
                states = torch.cat([states, new_states])
            outputs.append(states.mean(0))
        return torch.stack(outputs)

    def _create_context(self, batch_size: int) -> None:
        parameters = api.llama_context_default_params()
        parameters.n_ctx = parameters.n_batch = self.max_length
        parameters.n_ubatch = batch_size
        parameters.n_threads = parameters.n_threads_batch = torch.get_num_threads()
        parameters.embeddings = not self.is_text
        parameters.pooling_type = api.LLAMA_POOLING_TYPE_NONE
        api.llama_free(self.context)
        self.context = api.llama_init_from_model(self.llama_model, parameters)
        self.batch_size = batch_size

    def _decode_tokens(self, tokens: np.ndarray, start: int, output_positions: set[int]) -> None:
        batch = self.batch
        batch.n_tokens = len(tokens) - start
        if self.is_text:
            np.ctypeslib.as_array(batch.token, (batch.n_tokens,))[:] = tokens[start:]
        else:
            embeddings = self.embeddings[self.to_long_tensor(tokens[start:])]
            _view_as_tensor(batch.embd, *embeddings.shape).copy_(embeddings)
        for index, position in enumerate(range(start, len(tokens))):
            batch.pos[index] = position
            batch.logits[index] = position in output_positions
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = 0
        if status := api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self.processed_token_count += batch.n_tokens


def _view_as_tensor(pointer: object, row_count: int, column_count: int) -> Tensor:
    return torch.from_numpy(np.ctypeslib.as_array(pointer, (row_count, column_count)))


def write_gguf(model: LlamaForCausalLM, path: str) -> None:
    """Write the weights in their original precision, without a tokenizer, since the inputs are already tokenized."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        weight = weight.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp applies RoPE to adjacent pairs of a head's dimensions, and transformers to its two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        gguf_name = name_map.get_name(name, try_suffixes=[".weight"])
        if weight.ndim == 2 and weight.dtype == torch.bfloat16:
            writer.add_tensor(gguf_name, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(gguf_name, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
