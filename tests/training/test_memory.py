import pytest
import torch

import capt_ray
from capt_ray.config.options import TrainingOptions
from capt_ray.tasks.recommend.pooled import Pooled
from capt_ray.training.deepspeed_engine import list_remedies
from tests import tiny


class OutOfMemoryInLoading(Pooled):
    def build(self):
        raise torch.OutOfMemoryError


class OutOfMemoryInForward(Pooled):
    def queries(self, batch):
        raise torch.OutOfMemoryError


EXPECTED_MESSAGES = {
    "OutOfMemoryInLoading": r"while loading the model. Options: set kl=0, [^;]*; use a GPU with more memory$",
    "OutOfMemoryInForward": "while running the model. Options: lower pack_tokens",
}


def assert_out_of_memory_message(model, output_directory, recommender):
    options = {"items": tiny.make_items(), "recommender": f"tests.training.test_memory:{recommender}", "kl": 0.1}
    with pytest.raises(capt_ray.CaptRayError, match=EXPECTED_MESSAGES[recommender]):
        capt_ray.train(model, tiny.make_recommendation_rows(4), output_directory, **options)


@pytest.mark.usefixtures("local_executor")
@pytest.mark.parametrize("recommender", EXPECTED_MESSAGES)
def test_the_error_names_the_phase_that_ran_out_of_memory(llama, tmp_path, recommender):
    assert_out_of_memory_message(llama, tmp_path, recommender)


@pytest.mark.parametrize(
    ("phase", "options", "expected", "unexpected"),
    [
        ("loading the model", {"lora_rank": 0}, ["lora_rank=16"], ["zero_stage", "offload", "pack_tokens", "kl"]),
        ("loading the model", {"dtype": "float32"}, ["dtype=bfloat16"], ["lora_rank", "gradient_checkpointing"]),
        ("allocating optimizer state", {}, ["set zero_stage=3", "offload=all"], ["pack_tokens", "checkpointing"]),
        ("running the model", {}, ["pack_tokens", "gradient_checkpointing"], ["dtype", "kl"]),
        (
            "running the model",
            {"gradient_checkpointing": True, "zero_stage": 3, "offload": "all"},
            ["pack_tokens"],
            ["gradient_checkpointing", "zero_stage", "offload"],
        ),
    ],
)
def test_remedies_apply_to_the_phase_and_omit_options_already_set(phase, options, expected, unexpected):
    remedies = " ".join(list_remedies(phase, TrainingOptions(**options), worker_count=2))
    assert [name for name in expected + unexpected if name in remedies] == expected
