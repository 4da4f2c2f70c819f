"""Keep an LLM recommender current by fine-tuning on the new rows that matter.

Each command is a function of the same name, whose keyword arguments are its options: see `help(capt_ray.adapt)`. Input
rows may be a path, an Arrow table, a pandas DataFrame, a Ray dataset or a Hugging Face dataset. `Recommender` and
`Ranker` run inference in process.
"""

import importlib
from typing import Any

# Every Ray worker imports this package, so its public names are imported lazily.
_MODULE_BY_NAME = {
    **dict.fromkeys(("demo", "prepare", "train", "score", "select", "evaluate", "predict", "adapt", "sweep"), "api"),
    **dict.fromkeys(("study", "report", "export", "forget", "Result"), "api"),
    **dict.fromkeys(("CaptRayError", "InputError"), "errors"),
    "Ranker": "inference.ranker",
    "Recommender": "inference.recommender",
    "RecommendModel": "tasks.recommend.model",
    "Wording": "tasks.recommend.encoder",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'capt_ray' has no attribute {name!r}")
    return getattr(importlib.import_module(f"capt_ray.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
