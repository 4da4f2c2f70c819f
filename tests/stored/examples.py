"""Example outputs of each format version, as archives that later versions must open.

Never rewrite an archive. To add one for a new format version, run:

python -m tests.stored.examples
"""

import json
import shutil
import tarfile
from datetime import datetime, timedelta
from pathlib import Path

import pyarrow.parquet as pq

import capt_ray
from capt_ray.runtime.connection import connect_to_ray
from capt_ray.storage.artifacts import FORMAT_VERSION
from tests import tiny
from tests.likes import ITEMS, make_events

ARCHIVES = sorted(Path(__file__).parent.glob("version-*.tar.gz"))
ORIGINAL_DIRECTORY = Path("/tmp/capt-ray-example")
EXAMPLE_CONTEXT = "red film night"
CANDIDATE_IDS = ["0001", "0002", "0003"]
HTML_INJECTION_TEXT = '<script>document.title = "ran"</script><img src=x onerror="document.title = \'ran\'">'


def extract_example(archive, directory):
    """Extract `archive` to `directory`, and update the base model paths as a user would after moving the model."""
    shutil.unpack_archive(archive, directory)
    for file in directory.rglob("adapter_config.json"):
        file.write_text(file.read_text().replace(str(ORIGINAL_DIRECTORY), str(directory)))
    return directory


def write_examples(directory):
    base_model = tiny.make_model(directory / "base", "bert", hidden_size=16, intermediate_size=16)
    rows = tiny.make_recommendation_rows(400, max_word_count=6, item_indices=[*range(12), 0, 0, 0, 1, 1]).to_pandas()
    rows["time"] = [datetime(2024, 1, 1) + timedelta(hours=index) for index in range(400)]
    rows["conversation_id"] = rows["id"]
    rows["context"] = "=1+1 " + HTML_INJECTION_TEXT + rows["context"]
    rows["title"] = rows["item_id"] + " <b>film</b>"
    rows.loc[200:, ["item_id", "title"]] = rows.loc[200:, ["item_id", "title"]].replace("0000", "0011", regex=True)
    options = {"dtype": "float32", "batch_size": 8, "lora_rank": 2}
    with connect_to_ray():
        capt_ray.prepare("table", rows, directory / "data")
        items = directory / "data/items.parquet"
        capt_ray.train(
            base_model, directory / "data/phase-0/train.parquet", directory / "stale", items=items, **options
        )
        update_options = {"model": directory / "stale", "data": directory / "data/phase-1", **options}
        capt_ray.adapt(**update_options, out=directory / "run", criterion="capt")
        capt_ray.adapt(**update_options, out=directory / "full", recipe="full")
        capt_ray.sweep(
            **update_options,
            out=directory / "sweep",
            search={"budget": [0.1, 0.3], "tau": [0, 0.2], "delta": [0.01, 1]},
        )
        llama = tiny.make_model(directory / "llama")
        preference_events = make_events(200)
        capt_ray.train(llama, preference_events, directory / "likes", items=ITEMS, **options)
    ranking = capt_ray.Ranker(directory / "likes", preference_events, dtype="float32").rank("u1", CANDIDATE_IDS)
    (directory / "ranked.json").write_text(json.dumps(ranking))
    pq.write_table(preference_events, directory / "events.parquet")
    for subdirectory in ("tune", "trials"):
        shutil.rmtree(directory / "sweep" / subdirectory)
    result = capt_ray.predict(directory / "run/model", context=EXAMPLE_CONTEXT, dtype="float32")
    (directory / "answers.json").write_text(json.dumps(result["recommendations"]))


if __name__ == "__main__":
    ORIGINAL_DIRECTORY.mkdir()
    write_examples(ORIGINAL_DIRECTORY)
    with tarfile.open(Path(__file__).parent / f"version-{FORMAT_VERSION}.tar.gz", "x:gz") as archive:
        archive.add(ORIGINAL_DIRECTORY, ".")
    shutil.rmtree(ORIGINAL_DIRECTORY)
