"""What each value of option `recipe` means. Behaviour depends on these fields, never on a recipe's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    selects_rows: bool
    """Whether it trains on selected rows rather than on all rows."""
    extends_algorithm: bool
    """Whether it adds model selection, and the retrieval memory or else final fine-tuning and calibration."""
    default_criterion: str
    """What `criterion='auto'` means when no scored sample decides it."""
    max_proxy_layer_fraction: float
    trains: bool = True
    """Whether it takes gradient steps."""
    samples_negatives: bool = False
    """Whether L_t and L_p are the training loss against sampled negatives, rather than the full catalogue's."""

    @property
    def samples_criterion(self) -> bool:
        """Whether a scored sample resolves `criterion='auto'`."""
        return self.selects_rows and self.extends_algorithm


RECIPES = {
    "default": Recipe(
        selects_rows=True, extends_algorithm=True, default_criterion="drawn", max_proxy_layer_fraction=0.2
    ),
    "published": Recipe(
        selects_rows=True,
        extends_algorithm=False,
        default_criterion="capt",
        max_proxy_layer_fraction=1,
        samples_negatives=True,
    ),
    "full": Recipe(selects_rows=False, extends_algorithm=True, default_criterion="drawn", max_proxy_layer_fraction=0.2),
    "memory": Recipe(
        selects_rows=False,
        extends_algorithm=True,
        default_criterion="drawn",
        max_proxy_layer_fraction=0.2,
        trains=False,
    ),
}
