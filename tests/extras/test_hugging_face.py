import math

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from trl import SFTConfig, SFTTrainer

import capt_ray
from capt_ray.data.rows import open_rows, open_splits
from tests import tiny

CHAT = [{"from": "human", "value": "red"}, {"from": "gpt", "value": "blue"}]
ROW_BY_FORMAT = {
    "pairs": {"prompt": "red", "response": " blue"},
    "sharegpt": {"conversations": CHAT},
    "alpaca": {"instruction": "red", "input": "", "output": "blue", "text": "green"},
    "recommend": {"conversations": CHAT[:1], "item_id": "7", "response": "blue"},
}


@pytest.mark.parametrize("row_format", ROW_BY_FORMAT)
@pytest.mark.parametrize(("extension", "loader"), [("parquet", "parquet"), ("jsonl", "json"), ("csv", "csv")])
def test_exported_rows_train_in_trl_without_conversion(tmp_path, row_format, extension, loader):
    model = tiny.make_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(template=tiny.CHAT_TEMPLATE))
    scores = pa.Table.from_pylist(
        [ROW_BY_FORMAT[row_format] | {"loss_target": loss, "loss_proxy": 1} for loss in range(4)]
    )
    pq.write_table(scores, tmp_path / "scores.parquet")
    capt_ray.select(tmp_path / "scores.parquet", tmp_path / "selected", budget=2)
    file = capt_ray.export(tmp_path / "selected", tmp_path / f"rows.{extension}")["out"]

    rows = getattr(datasets.Dataset, f"from_{loader}")(file, cache_dir=tmp_path / "cache")
    sft_config = SFTConfig(
        str(tmp_path / "out"), max_steps=1, use_cpu=True, bf16=False, report_to="none", save_strategy="no"
    )
    trainer = SFTTrainer(model, sft_config, train_dataset=rows)
    text = trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"])
    assert 0 <= text.index("red") < text.index("blue")
    assert 0 < trainer.train().training_loss < math.inf


def test_datasets_in_memory_and_saved_to_disk(tmp_path):
    rows = tiny.make_text_rows(2500)
    dataset = datasets.Dataset(rows)
    subset = dataset.select(range(2499, 0, -2))
    assert open_rows(subset, "data").read_table().to_pydict() == subset.to_dict()
    assert open_rows(dataset.to_iterable_dataset(), "data").read_table() == rows
    splits = datasets.DatasetDict(train=dataset, validation=subset, test=subset)
    splits.save_to_disk(tmp_path, num_shards={"train": 2, "validation": 1, "test": 1})
    assert open_splits(str(tmp_path))["train"].read_table() == rows
    with pytest.raises(capt_ray.InputError, match="one split of a Hugging Face dataset, not DatasetDict"):
        open_rows(splits, "data")
