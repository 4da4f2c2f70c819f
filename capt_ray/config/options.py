"""Option groups with their defaults, shared by the CLI, YAML files and the Python API.

The docstring of each field is its `--help` text. After changing one, run `make generated`.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from capt_ray.config.parsing import (
    AUTO,
    BaseOptions,
    Budget,
    BudgetOrAuto,
    Delimiter,
    Encoding,
    IdList,
    NameList,
    NonNegativeFloat,
    NonNegativeInt,
    OptionMapping,
    PathString,
    Percentage,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    RowsInput,
    SearchSpace,
    Seed,
    split_commas,
)
from capt_ray.config.recipes import RECIPES
from capt_ray.errors import InputError

DEFAULT_DELTA = 0.01
CATALOGUE_COLUMNS = ("item_id", "title", "description", "vector", "active")
LOG_COLUMNS = (
    *("time", "id", "conversation_id", "user_id", "context", "messages", "prompt", "response"),
    *("role", "text", "turn", "item_id", "title", "description"),
)  # fmt: skip
RATING_COLUMNS = ("rating", "label")
# Options that a manifest omits; it identifies the inputs by their fingerprints instead.
PATH_OPTIONS = ("model", "data", "items", "history", "out", "reuse")
# Options for parallelism, batching and timeouts. They affect only rounding, so a run can resume with other values.
EXECUTION_OPTIONS = frozenset({
    *("actors", "gpus_per_actor", "block_rows", "compile", "pack_tokens", "wait"),
    *("workers", "accumulation", "zero_stage", "offload", "gradient_checkpointing", "checkpoint_seconds"),
})  # fmt: skip


def drop_execution_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in EXECUTION_OPTIONS}


class OutputOptions(BaseOptions):
    out: PathString
    """Output directory: new, empty, or written by an earlier run of the same command."""
    reuse: bool = True
    """Reuse a cached output whose inputs and options match, instead of recomputing it."""


class SeedOptions(BaseOptions):
    heading = "reproducibility"

    seed: Seed = 0
    """Random seed for adapter initialization, row order, negative sampling and the criteria that sample rows."""


class RecommenderOptions(BaseOptions):
    heading = "recommender"

    recommender: str | None = None
    """pooled, pecrs, reficr, rta or module:Class; for the preference task stream, recicl, tallrec or binllm.

    Default: the recommender that the model was trained with, else pooled or stream.
    """
    recommender_settings: OptionMapping = {}
    """Options specific to the recommender, such as {reranked: 50}. Default: those that the model was trained with."""


class EngineOptions(RecommenderOptions):
    """How a model is loaded and run, in both training and inference."""

    heading = "model execution"

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Device on which models run; auto uses GPUs if there are any."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Compute precision; auto is bfloat16 if the hardware supports it and the model is accurate in it, else float32."""
    attention: Literal["auto", "blocks", "flex", "padded"] = "auto"
    """Attention implementation; auto packs sequences (flex on GPUs, blocks on CPUs) if the architecture allows."""
    pack_tokens: PositiveInt | None = None
    """Tokens per forward pass, which bounds memory. Default: 2,048 on CPUs; on GPUs 16,384, or 8,192 in training."""
    max_length: Annotated[PositiveInt, Field(ge=8)] | None = None
    """Token limit per row. Default: the value that capt-ray trained the model with, else 256 (recommend) or 4,096."""
    chat_template: bool = True
    """Apply the tokenizer's chat template, if it has one, to text rows."""
    wait: NonNegativeFloat = 0
    """Seconds to wait for an autoscaler to add nodes that the cluster lacks or has lost."""


class InferenceOptions(EngineOptions):
    heading = "batch inference"

    actors: PositiveInt | None = None
    """Number of inference actors. Default: as many as the GPUs allow; on CPUs, each actor gets one to four cores."""
    gpus_per_actor: PositiveInt | None = None
    """GPUs of one node across which an actor splits its models' layers. Default: the minimum that fits the models."""
    block_rows: PositiveInt = 1024
    """Rows per block sent to an actor."""
    compile: bool | None = None
    """Fuse the layers' elementwise operations with torch.compile. Default: if the job amortizes the compilation."""
    quantize: Literal["none", "int8", "fp8"] = "none"
    """Run the layers' matmuls in 8 bits, which changes the losses. Requires the quantize extra, and fp8 a GPU."""


class DistributedOptions(BaseOptions):
    heading = "distributed training"

    workers: PositiveInt | None = None
    """Number of training workers. Default: one per GPU, or one on CPUs."""
    accumulation: PositiveInt = 1
    """Minimum gradient accumulation micro-batches per worker and step; pack_tokens may require more."""
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 2
    """DeepSpeed ZeRO stage, 0 to 3."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What to offload to host memory: optimizer state (ZeRO 1 to 3), or all, which adds the weights (ZeRO 3)."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    checkpoint_seconds: NonNegativeFloat = 60
    """Seconds between checkpoints for resuming an interrupted run; more if checkpointing would take 5% of the time."""

    @model_validator(mode="after")
    def _validate_offload(self) -> Self:
        min_stage = {"none": 0, "optimizer": 1, "all": 3}[self.offload]
        if self.zero_stage < min_stage:
            raise ValueError(f"offload={self.offload!r} requires zero_stage={min_stage} or higher")
        return self


class TrainingOptions(DistributedOptions, SeedOptions, EngineOptions):
    heading = "training"

    epochs: NonNegativeInt = 2
    """Number of training epochs."""
    batch_size: PositiveInt = 32
    """Global batch size: rows per optimizer step, summed over all workers."""
    learning_rate: PositiveFloat | None = None
    """Peak learning rate of the backbone. Default: 2e-4 * sqrt(4096 / hidden size) with LoRA, 0.1x that without."""
    item_learning_rate: PositiveFloat = 3e-3
    """Peak learning rate of item residuals; item biases use 100x this, and a recommender's other weights 0.1x."""
    lora_rank: NonNegativeInt | None = None
    """LoRA rank; 0 fine-tunes all weights. Default: the value that capt-ray trained the model with, else 16."""
    tuned_layers: PositiveFraction = 1.0
    """Fraction of the backbone's layers to train, counted from the top; at least one layer."""
    negatives: PositiveInt = 16_384
    """Maximum negative items per step; the number of uniform negatives is capped at the catalogue size."""
    tau: Annotated[NonNegativeFloat, Field(le=1)] = 0.2
    """Fraction of negatives sampled from the selected rows' items. Updates with a non-capt criterion default to 0."""
    kl: NonNegativeFloat = 0
    """Weight of KL(new model, old model) in the loss. Costs a second copy of the model and two more passes."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """Optimizer."""
    max_grad_norm: NonNegativeFloat = 5.0
    """Gradient norm clipping threshold; 0 disables clipping."""


class CriterionOptions(SeedOptions):
    heading = "row selection"

    criterion: str = "capt"
    """capt, drawn, rho, maxloss, random, contexts, conversations, less, greats, or a plugin as module:function."""


class GradientOptions(BaseOptions):
    heading = "gradient criteria (less, greats)"

    gradient_rows: PositiveInt = 4096
    """Maximum number of validation rows whose gradients less and greats compare with each row's gradient."""
    warm_up_share: PositiveFraction = 0.05
    """Fraction of the rows on which less warms up its adapter."""
    warm_up_settings: OptionMapping = {}
    """Training options for that warm-up. Each warm-up epoch (4 by default) costs a backward pass over every row."""
    projection: PositiveInt = 8192
    """Dimension of the gradient projection that less uses."""

    def parse_warm_up(self, shared_values: Mapping[str, Any]) -> TrainingOptions:
        """Return the training options of LESS's warm-up, which needs an adapter and Adam's moments."""
        defaults = {"epochs": 4, "kl": 0, "optimizer": "adamw", "lora_rank": shared_values.get("lora_rank") or None}
        training = parse_nested_training("warm_up_settings", {**shared_values, **defaults}, self.warm_up_settings)
        if training.optimizer != "adamw" or training.lora_rank == 0 or not training.epochs:
            raise InputError("option 'warm_up_settings': less requires adamw, and epochs and lora_rank above 0")
        return training


def parse_nested_training(
    option_name: str, shared_values: Mapping[str, Any], overrides: Mapping[str, Any]
) -> TrainingOptions:
    """Return training options with `overrides`, the value of option `option_name`, applied."""
    if fixed_names := overrides.keys() & EngineOptions.model_fields:
        raise InputError(f"option {option_name!r}: {min(fixed_names)!r} must be the same for all models")
    return TrainingOptions.parse({**shared_values, **overrides})


class SelectionOptions(CriterionOptions):
    heading = "row selection"

    budget: Budget = 0.3
    """Rows to select: a fraction (0.3 or 30%) or a count (5000)."""
    weighting: bool = True
    """Weight each row that capt selects by its importance. The other criteria use uniform weights."""
    delta: NonNegativeFloat = DEFAULT_DELTA
    """The smoothing term δ of the importance L_t / (L_p + δ)."""
    wrong_share: Annotated[NonNegativeFloat, Field(le=1)] | None = None
    """Label noise rate that criterion drawn assumes. Default: in an update, estimated from the val split; else 0."""


class CatalogueOptions(BaseOptions):
    items: RowsInput = None
    """Item catalogue (item_id, title; optional description, vector, active). Default: the one stored in the model."""


class HistoryOptions(CatalogueOptions):
    history: RowsInput = None
    """Interaction history for preference rows. Default: events.parquet, if the rows are in an output of prepare."""


class InputOptions(HistoryOptions):
    model: PathString
    """A Hugging Face model id or directory, a PEFT adapter, or an output of train."""
    data: RowsInput
    """Input rows in Parquet, JSON Lines or CSV: a file, a directory, a glob or a URI."""


class ReportingOptions(BaseOptions):
    show_text: bool = True
    """Include row text and item titles in the report. If false, the report contains only numbers and charts."""


class PreparationOptions(BaseOptions):
    heading = "rows and splits"

    task: Literal["auto", "recommend", "preference", "text"] = "auto"
    """Task to create rows for; auto is recommend if the log refers to items."""
    keep_repeats: bool = False
    """Keep rows whose item already occurs in the conversation or in the user's history."""
    newest_first: bool | None = None
    """Whether a conversation's messages with equal timestamps are in reverse order. Default: inferred from the rest."""
    like: float | None = None
    """For preference, the minimum rating of a like. Default: 8 (movietweetings), 4 (movielens) or 5 (amazon)."""
    least_events: PositiveInt = 20
    """For preference, the minimum number of events per user and per item, counted once before any is dropped."""


class TextFileOptions(BaseOptions):
    heading = "text files (table)"

    column_names: NameList = []
    """Names of the leading columns of a log that has no header, such as user_id,item_id,rating,time."""
    delimiter: Delimiter | None = None
    """The log's delimiter, such as tab, | or ::. If set, any file suffix is accepted. Default: detects , ; tab or |."""
    encoding: Encoding | None = None
    """The log's text encoding, such as latin-1, cp1252 or utf-16. Default: UTF-8."""
    items_column_names: NameList = []
    """Like column_names, for the catalogue."""
    items_delimiter: Delimiter | None = None
    """Like delimiter, for the catalogue."""
    items_encoding: Encoding | None = None
    """Like encoding, for the catalogue."""


class PredictionOptions(BaseOptions):
    heading = "predictions"

    top: PositiveInt = 10
    """Number of items per prediction."""
    exclude: IdList = []
    """Comma-separated ids of items to exclude from recommendations."""
    exclude_seen: bool = False
    """Exclude items whose titles occur in the conversation, and those in the row's seen column."""


class MemoryOptions(BaseOptions):
    heading = "retrieval memory (default recommender)"

    memory_rows: NonNegativeInt = 100_000
    """Number of newest rows that the model's retrieval memory holds; 0 removes the memory."""
    memory_embeddings: NonNegativeInt | None = None
    """Newest distinct contexts per split to embed, at one forward pass each. Default: a quarter, at least 4,096."""


class EvaluationOptions(BaseOptions):
    heading = "evaluation"

    exclude_seen: bool = False
    """Rank as predict --exclude-seen does, without the items that a row's context or seen column names."""


class ModelSelectionOptions(EvaluationOptions):
    heading = "model selection"

    holdout: PositiveFraction | None = None
    """Fraction of the validation split's users or conversations to hold out. Default: all with a memory, else 0.2."""
    selection_metric: str | None = None
    """Holdout metric that an update must improve, such as ndcg@10. Default: log_rank for recommend, else loss."""
    min_confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.9
    """Confidence with which an update must beat the stale model on the selection metric."""
    max_regression: Percentage = 0.02
    """Tolerated relative regression in Recall@10, NDCG@10 or AUC; an update that probably exceeds it is rejected."""


class UpdateOptions(
    SelectionOptions, GradientOptions, ModelSelectionOptions, MemoryOptions, InferenceOptions, TrainingOptions
):
    heading = "update recipe"

    recipe: Literal["default", "published", "full", "memory"] = "default"
    """default adds every row to the retrieval memory, fine-tunes on selected rows, and ends with model selection.

    memory skips the fine-tuning; full fine-tunes on every row; published is Algorithm 1 of the paper alone.
    """
    criterion: str = AUTO
    """capt, drawn, rho, maxloss, random, contexts, conversations, less, greats or module:function.

    capt takes the top k by importance, and drawn samples by it.
    auto is resolved from a scored sample, or is capt with recipe published.
    """
    budget: BudgetOrAuto = 0.3
    """Rows to select: a fraction (0.3 or 30%), a count (5000), or auto, which follows the shift in a scored sample."""
    recount: bool = True
    """Learn from the labels of all rows, through the retrieval memory or else item-prior calibration."""
    val_epochs: NonNegativeInt = 2
    """Epochs on the validation split, for the proxy and for the final fine-tuning of a model without a memory.

    With recipe full, 0 skips the final fine-tuning.
    """
    proxy_settings: OptionMapping = {}
    """Training options for the proxy only, such as {learning_rate: 0.001}.

    The proxy's tuned_layers is at most 0.2 by default, unless recipe is published.
    """
    replay_budget: Budget | None = None
    """Rows of earlier phases to add to the training data: a fraction or a count."""
    replay_criterion: str | None = None
    """Criterion that ranks the replay rows. Default: the same as for the new rows."""

    @property
    def enables_memory(self) -> bool:
        """Whether the update refreshes the retrieval memory, if its task supports one."""
        return RECIPES[self.recipe].extends_algorithm and self.recount and self.memory_rows > 0

    @model_validator(mode="after")
    def _validate_recipe_options(self) -> Self:
        recipe = RECIPES[self.recipe]
        if not self.val_epochs and recipe.selects_rows:
            raise ValueError("val_epochs=0 requires recipe='full'; recipe='published' omits final fine-tuning instead")
        if recipe.trains and not self.epochs and not (recipe.extends_algorithm and self.val_epochs):
            raise ValueError("epochs=0 requires final fine-tuning on the validation split, or nothing is trained")
        if not recipe.trains and (self.replay_budget or not self.enables_memory):
            raise ValueError(f"recipe={self.recipe!r} requires recount=true, memory_rows above 0, and no replay")
        if self.replay_criterion and not self.replay_budget:
            raise ValueError("option 'replay_criterion' requires option 'replay_budget'")
        parse_nested_training("proxy_settings", self.get_values(TrainingOptions), self.proxy_settings)
        self.parse_warm_up(self.get_values(TrainingOptions))
        return self


class TrialOptions(BaseOptions):
    heading = "trials"

    concurrency: PositiveInt | None = None
    """Number of concurrent trials. Default: as many as the GPUs allow, or one per four CPU cores."""
    trackers: Annotated[list[Literal["mlflow", "wandb"]], BeforeValidator(split_commas)] = []
    """Comma-separated experiment trackers to log to besides TensorBoard; each requires the extra of the same name."""


class SearchOptions(TrialOptions):
    heading = "search"

    search: SearchSpace
    """Search space, with a list or a range per hyperparameter.

    Example: {budget: [0.1, 0.3], delta: {low: 0.01, high: 1, log: true}}.
    """
    searcher: Literal["auto", "grid", "random", "optuna"] = "auto"
    """Search algorithm; auto is grid if every dimension is a list and trials is not set, else optuna."""
    trials: PositiveInt | None = None
    """Number of distinct trials in a random or optuna search. Default: 20."""
    scheduler: Literal["none", "asha"] = "none"
    """Trial scheduler; asha stops the worse half of the trials at 25% and at 50% of their training."""
    metric: str = "loss"
    """Holdout metric that ranks the trials: loss, or a metric of the task such as recall@10 or auc."""
    tolerance: Percentage = 0.01
    """Relative tolerance: the smallest budget is reported among trials whose metric is this close to the best."""
