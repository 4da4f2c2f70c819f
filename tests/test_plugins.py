import sys

import pytest

from capt_ray.plugins import fingerprint_code, import_object

SOURCES = {
    "ranking_plugin.py": "import numpy\nimport ranking_helper\n\ndef rank():\n    from ranking_package import lazy\n",
    "ranking_helper.py": "from ranking_package.scale import FACTOR\n",
    "ranking_package/__init__.py": "",
    "ranking_package/scale.py": "from .constants import FACTOR\n",
    "ranking_package/constants.py": "FACTOR = 2\n",
    "ranking_package/lazy.py": "",
    "ranking_package/unused.py": "",
}


@pytest.mark.parametrize("edited_file", SOURCES)
def test_the_fingerprint_changes_with_each_module_that_a_plugin_imports(tmp_path, monkeypatch, edited_file):
    (tmp_path / "ranking_package").mkdir()
    for name, source in SOURCES.items():
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith("ranking_")]:
        del sys.modules[name]
    plugin = import_object("ranking_plugin:rank", "criterion")
    fingerprint = fingerprint_code(plugin)
    (tmp_path / edited_file).write_text(SOURCES[edited_file] + "OFFSET = 1\n")
    assert (fingerprint_code(plugin) == fingerprint) == edited_file.endswith("unused.py")
