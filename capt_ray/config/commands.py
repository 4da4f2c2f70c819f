"""One config class per command, composed of the option groups in `options`."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from capt_ray.config.options import (
    CATALOGUE_COLUMNS,
    LOG_COLUMNS,
    RATING_COLUMNS,
    CatalogueOptions,
    CriterionOptions,
    EvaluationOptions,
    GradientOptions,
    HistoryOptions,
    InferenceOptions,
    InputOptions,
    MemoryOptions,
    OutputOptions,
    PredictionOptions,
    PreparationOptions,
    RecommenderOptions,
    ReportingOptions,
    SearchOptions,
    SelectionOptions,
    TextFileOptions,
    TrainingOptions,
    TrialOptions,
    UpdateOptions,
)
from capt_ray.config.parsing import (
    BaseOptions,
    Budget,
    BudgetList,
    ColumnMapping,
    Conversation,
    IdList,
    MethodMapping,
    NonNegativeInt,
    NonNegativeIntList,
    PathString,
    PhaseSpec,
    PositiveInt,
    RowsInput,
)
from capt_ray.config.recipes import RECIPES
from capt_ray.errors import InputError


class PrepareConfig(TextFileOptions, PreparationOptions, OutputOptions):
    """Convert an interaction log or a public dataset into a catalogue and time-ordered phases."""

    heading = "rows and splits"
    leading_options = ("format", "path", "out")
    positional_options = ("format", "path")

    format: str
    """table for your own log; redial, reddit, inspired, movietweetings, movielens, amazon; or module:function."""
    path: RowsInput
    """A file, directory, glob, archive or URL."""
    columns: ColumnMapping = {}
    """For table: a mapping from fields to your columns, such as time=Date,context=Chat,user_id=user.id,title=Film."""
    items: RowsInput = None
    """For table: your item catalogue. Default: derived from the log."""
    items_columns: ColumnMapping = {}
    """For table: the column mapping of the catalogue, such as item_id=sku,title=name. Default: the same as columns."""
    phases: PhaseSpec | None = None
    """A number of equal-sized phases; day, week, month, quarter or year; or the dates on which new phases start.

    Each phase is split 8:1:1 into train, val and test. Default: 2, or 10 for preference.
    """
    date_order: Literal["auto", "dmy", "mdy", "ymd"] = "auto"
    """Field order of dates such as 01/02/2024; auto uses the order that parses every date, and fails if several do."""

    @model_validator(mode="after")
    def _validate_input_options(self) -> Self:
        _validate_mapping_keys("columns", self.columns, LOG_COLUMNS + RATING_COLUMNS + CATALOGUE_COLUMNS)
        _validate_mapping_keys("items_columns", self.items_columns, CATALOGUE_COLUMNS)
        catalogue_options = [name for name, value in self if name.startswith("items_") and value]
        if catalogue_options and self.items is None:
            raise ValueError(f"option {catalogue_options[0]!r} requires option 'items'")
        has_rating_options = (
            self.like is not None or self.columns.keys() & RATING_COLUMNS or "least_events" in self.model_fields_set
        )
        if has_rating_options and self.task != "preference":
            raise ValueError(
                "rating and label columns, and options 'like' and 'least_events', require --task preference"
            )
        return self


def _validate_mapping_keys(option_name: str, mapping: Mapping[str, str], valid_keys: tuple[str, ...]) -> None:
    for key in mapping:
        if key not in valid_keys:
            expected = ", ".join(dict.fromkeys(valid_keys))
            raise ValueError(f"option {option_name!r}: the key before each = must be one of {expected}; got {key!r}")


class TrainConfig(MemoryOptions, TrainingOptions, OutputOptions, InputOptions):
    """Fine-tune a model, with per-row weights if the rows are an output of select."""

    heading = "training"
    leading_options = ("model", "data", "out", "items")

    reindex: bool = False
    """For rta: train only the aggregator, on the titles that the language model generates for these contexts."""


class ScoreConfig(CriterionOptions, GradientOptions, InferenceOptions, OutputOptions, HistoryOptions):
    """Compute each row's target loss, proxy loss and importance, or its influence score with less or greats."""

    leading_options = ("target", "proxy", "data", "out", "items")
    accepts_config_file = True

    target: PathString
    """The stale model, whose loss is L_t."""
    proxy: PathString | None = None
    """The model fine-tuned on the validation split, whose loss is L_p. Required, except with less and greats."""
    data: RowsInput
    """Input rows in Parquet, JSON Lines or CSV: a file, a directory, a glob or a URI."""
    val: RowsInput = None
    """Validation rows, which less and greats use instead of a proxy."""
    negatives: PositiveInt | None = None
    """For recommend, compute the losses against this many seeded negatives, as recipe published does. Default: all."""


class SelectConfig(SelectionOptions, OutputOptions):
    """Select the top-ranked rows and compute their training weights."""

    leading_options = ("scores", "out")
    positional_options = ("scores",)

    scores: RowsInput
    """An output of score, or any rows with the columns that the criterion reads."""


class EvaluateConfig(EvaluationOptions, InferenceOptions, InputOptions):
    """Compute a model's loss and ranking metrics."""

    leading_options = ("model", "data", "items")


class RecommenderConfig(InferenceOptions, HistoryOptions):
    """Options of `predict` that `Recommender` and `Ranker` also accept."""

    model: PathString
    """An output of train, adapt or export."""

    @classmethod
    def from_in_process_options(cls, values: Mapping[str, object]) -> Self:
        """Parse `values` for in-process inference, rejecting the options that apply only on Ray."""
        config = cls.parse(values)
        for name in ("actors", "gpus_per_actor", "block_rows", "wait"):
            if getattr(config, name) != cls.model_fields[name].default:
                raise InputError(
                    f"option {name!r} applies only to batch prediction on Ray; omit it for one conversation or user"
                )
        return config


class RecommendRequest(PredictionOptions):
    """The arguments of `Recommender.recommend` and `Recommender.reply`."""

    context: Conversation


class PredictConfig(PredictionOptions, RecommenderConfig, OutputOptions):
    """Recommend items for one conversation or user, or run batch prediction on many rows."""

    leading_options = ("model",)

    context: Conversation | None = None
    """One conversation to recommend items for, in process."""
    user: Annotated[str, BeforeValidator(str)] | None = None
    """One user for whom a preference model ranks items in process, given the events in history."""
    candidates: IdList = []
    """Comma-separated ids of the items to rank for that user. Default: all items that the user has not rated."""
    data: RowsInput = None
    """Rows for batch prediction on Ray Data; requires out."""
    out: PathString | None = None  # type: ignore[assignment]
    """Output directory for batch predictions."""
    reply: bool = False
    """Also generate a reply that recommends the top item, with pecrs or reficr."""

    @model_validator(mode="after")
    def _validate_inputs(self) -> Self:
        inputs = [value for value in (self.context, self.user, self.data) if value is not None]
        if len(inputs) != 1 or (self.data is None) != (self.out is None):
            raise ValueError("specify either 'context', or 'user', or 'data' and 'out'")
        if self.candidates and self.user is None:
            raise ValueError("option 'candidates' requires option 'user'")
        return self


class UpdateConfig(UpdateOptions, ReportingOptions, OutputOptions, InputOptions):
    """Options of one model update: a run of `adapt`, or a trial of `sweep` or `study`."""

    leading_options = ("model", "data", "out", "items")
    accepts_config_file = True

    data: PathString
    """A directory with train, val and test splits."""
    replay: RowsInput = None
    """Rows of earlier phases, of which replay_budget are selected."""

    @model_validator(mode="after")
    def _validate_replay(self) -> Self:
        if (self.replay is None) != (self.replay_budget is None):
            raise ValueError("options 'replay' and 'replay_budget' must be specified together")
        return self


class AdaptConfig(UpdateConfig):
    """Update a stale model, and publish the update only if it is better on the holdout set."""

    heading = "update recipe"

    dry_run: bool = False
    """Only score a sample, and report the distribution shift and the estimated duration of the update."""

    @model_validator(mode="after")
    def _validate_dry_run(self) -> Self:
        if self.dry_run and not RECIPES[self.recipe].trains:
            raise ValueError(f"option 'dry_run' estimates the time of fine-tuning, which recipe={self.recipe!r} skips")
        return self


class SweepConfig(SearchOptions, UpdateConfig):
    """Search the hyperparameters of adapt, scoring the rows only once."""

    items: PathString | None = None
    """Item catalogue (item_id, title; optional description, vector, active). Default: the one stored in the model."""
    history: PathString | None = None
    """Interaction history for preference rows. Default: events.parquet, if the rows are in an output of prepare."""
    replay: PathString | None = None
    """Rows of earlier phases, of which replay_budget are selected."""
    budget: Budget = 0.3
    """Rows to select: a fraction (0.3 or 30%) or a count (5000)."""


class StudyConfig(UpdateOptions, TrialOptions, OutputOptions, HistoryOptions):
    """Compare methods across budgets, seeds and phases, and write the tables and figures."""

    heading = "study design"
    leading_options = ("model", "data", "out", "items")
    accepts_config_file = True

    model: PathString
    """Initial model of the first phase: a stale model, or a language model that has not been fine-tuned."""
    data: PathString
    """An output of prepare, with a directory per phase; or one directory with train, val and test splits."""
    methods: MethodMapping = {"full": {}, "random": {}, "capt": {}}
    """Criteria, auto, full and memory; or other names with options, such as {mine: {criterion: capt, tau: 0}}."""
    budgets: BudgetList | None = None
    """Comma-separated budgets at which each method runs. Default: budget."""
    seeds: NonNegativeIntList | None = None
    """Comma-separated random seeds. Default: three consecutive seeds, starting at seed."""
    phases: NonNegativeIntList | None = None
    """Phase numbers; each phase starts from the model of the previous one. Default: all except phase 0."""
    condition: Literal["duplicates", "templated", "known", "wrong_labels"] | None = None
    """Alter each phase's training split as production logs differ from benchmarks. Val and test are unchanged."""
    condition_rate: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Fraction of the training rows that the condition replaces."""
    pilot: NonNegativeInt = 0
    """Number of familiar rows, and of synthetic outliers, to trace in each criterion's ranking of the first phase."""
    metric: str | None = None
    """Metric shown in the tables and figures. Default: recall@10; auc for preference, and loss for text."""
    models: MethodMapping | None = None
    """Instead of methods, for preference: recommenders and baselines to train once and evaluate on later phases."""
    trained_phases: PositiveInt | None = None
    """Number of initial phases on whose rows, of all splits, those models train. Default: half of the phases."""
    test_rows: PositiveInt | None = None
    """Number of evaluation rows per later phase, sampled by user. Default: all."""
    retrain: bool = True
    """Also train each of those models on all phases except the last, which the PDM metric requires."""


class ExportConfig(OutputOptions, CatalogueOptions, RecommenderOptions):
    """Export a merged model with its item vectors and a model card, or the selected rows as one file for TRL."""

    leading_options = ("source", "out")
    positional_options = ("source",)

    source: PathString
    """A model, an output of select, or an output of adapt or sweep, which contains both."""
    out: PathString
    """A directory for the model, or a file for the rows: .parquet, .jsonl or .csv."""
    overwrite: bool = False
    """Overwrite the output file of rows if it exists."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Precision of the merged weights; auto is the base model's dtype."""
    memory: bool = True
    """Include the retrieval memory. If false, the exported model ranks by its item vectors alone."""


class ForgetConfig(BaseOptions):
    """Copy a model without some users' rows in its retrieval memory."""

    leading_options = ("model", "users", "out")
    positional_options = ("model",)

    model: PathString
    """An output of train, or the model directory of adapt."""
    users: IdList
    """Comma-separated values of user_id, or of conversation_id for rows without a user_id."""
    out: PathString
    """Output directory for the copy."""


class ReportConfig(BaseOptions):
    """Write a run's report as one self-contained HTML file."""

    leading_options = positional_options = ("run",)

    run: PathString
    """An output directory of adapt, sweep or study."""
    out: PathString | None = None
    """Output file. Default: report.html in the run's directory."""
    against: PathString | None = None
    """A baseline run with recipe full on the same rows, whose measured cost replaces the estimate."""
    show_text: bool | None = None
    """Include row text and item titles. Default: the run's value of show_text."""


class DemoConfig(BaseOptions):
    """Adapt a small pretrained model to a synthetic dataset."""

    out: PathString = "runs/demo"
    """Output directory."""
    model: PathString = "sentence-transformers/all-MiniLM-L6-v2"
    """The pretrained backbone."""


COMMANDS: dict[str, type[BaseOptions]] = {
    "demo": DemoConfig,
    "prepare": PrepareConfig,
    "train": TrainConfig,
    "score": ScoreConfig,
    "select": SelectConfig,
    "evaluate": EvaluateConfig,
    "predict": PredictConfig,
    "adapt": AdaptConfig,
    "sweep": SweepConfig,
    "study": StudyConfig,
    "report": ReportConfig,
    "export": ExportConfig,
    "forget": ForgetConfig,
}
