import json
import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_demo_with_the_pretrained_model_selects_valuable_rows_most_often(tmp_path):
    """Requires a download of the model."""
    online_environment = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    stdout = subprocess.check_output(
        [sys.executable, "-m", "capt_ray", "demo", f"--out={tmp_path}", "--json"], env=online_environment
    )
    counts_by_class = json.loads(stdout)["planted"]
    selected_fractions = {row_class: counts["kept"] / counts["rows"] for row_class, counts in counts_by_class.items()}
    assert selected_fractions["valuable"] > 2 * max(selected_fractions["familiar"], selected_fractions["outlier"])
