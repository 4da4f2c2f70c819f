"""Resolves a recipe and its options into an `AdaptPlan`: which stages run, and with which options."""

import logging
from dataclasses import dataclass, replace
from typing import Self

from capt_ray.config.options import (
    DistributedOptions,
    EngineOptions,
    GradientOptions,
    InferenceOptions,
    MemoryOptions,
    ModelSelectionOptions,
    SelectionOptions,
    TrainingOptions,
    UpdateOptions,
    parse_nested_training,
)
from capt_ray.config.parsing import AUTO
from capt_ray.config.recipes import RECIPES
from capt_ray.data.columns import INFLUENCE_COLUMNS, LOSS_COLUMNS, SCORE_COLUMNS
from capt_ray.data.recency import RowOrderError, compute_row_ages
from capt_ray.data.rows import Rows
from capt_ray.engine.architectures import select_packing
from capt_ray.engine.packing import Packing
from capt_ray.errors import InputError
from capt_ray.selection.criteria import NOISE_MASK_PARAMETER, get_criterion, resolve_budget
from capt_ray.selection.diagnostics import MIN_PROXY_GAIN, SampleStatistics
from capt_ray.selection.ranking import estimate_noise_from_scores, extract_losses, sample_rows
from capt_ray.stages.influence import InfluenceSpec
from capt_ray.stages.memory import MemoryUpdate
from capt_ray.stages.phase import AdaptJob, PhaseData, train_proxy
from capt_ray.stages.score import ScoringSpec, SeededNegatives, score_rows
from capt_ray.stages.train import TrainingSpec, resolve_training_defaults
from capt_ray.storage.artifacts import Result
from capt_ray.tasks.protocols import SupportsCalibration
from capt_ray.tasks.recommend.memory import RetrievalMemory
from capt_ray.training.segments import TrainingSegment

SAMPLE_ROW_COUNT = 1024
# A proxy trained on fewer rows has not learned the shift. Shifted rows would look like label noise, and fine-tuning
# would look useless.
MIN_PROXY_ROW_COUNT = 50
# If the stale memory gives the model's logits a smaller weight, the proxy's loss cannot show what training would gain.
MIN_MODEL_WEIGHT = 0.1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdaptPlan:
    """A stage whose field is None is skipped."""

    recipe_name: str
    proxy_training: TrainingOptions | None
    scoring: ScoringSpec | None
    selection: SelectionOptions | None
    replay_scoring: ScoringSpec | None
    replay_selection: SelectionOptions | None
    training: TrainingOptions | None
    final_epoch_count: int
    """Of final fine-tuning on the recent rows."""
    calibrates: bool
    """Whether training ends with item-prior calibration."""
    memory: MemoryOptions | None
    """None leaves the retrieval memory as it is."""
    holdout: Rows | None
    model_selection: ModelSelectionOptions
    inference: InferenceOptions
    explanation: Result | None = None
    """What a scored sample showed, if one resolved `auto` options."""

    def build_training_spec(
        self, data: PhaseData, rows: Rows, replay_rows: Rows | None = None, monitors_holdout: bool = False
    ) -> TrainingSpec:
        assert self.training
        segments = [TrainingSegment("data", rows, self.training.epochs, replay_rows)]
        if self.final_epoch_count:
            segments.append(TrainingSegment("val", data.recent, self.final_epoch_count))
        return TrainingSpec(
            segments=segments,
            options=self.training,
            label_counts=data.label_counts if self.calibrates else None,
            memory=self.build_memory_update(data),
            holdout=self.holdout if data.uses_memory or monitors_holdout else None,
            monitors_holdout=monitors_holdout,
            exclude_seen=self.model_selection.exclude_seen,
        )

    def build_memory_update(self, data: PhaseData) -> MemoryUpdate | None:
        row_sets = [data.all_train, data.validation]
        return MemoryUpdate(row_sets, self.memory, self.inference, data.uses_memory) if self.memory else None

    def without_training(self) -> Self:
        return replace(self, training=None)

    def without_selection(self) -> Self:
        """Return the part of the plan that trials share: the proxy and the scores."""
        return replace(self, selection=None, replay_selection=None, training=None)


def resolve_plan(job: AdaptJob, config: UpdateOptions) -> AdaptPlan:
    """Return the final plan. Resolving `auto` trains the proxy and scores a sample, which `run_capt` then reuses."""
    return resolve_plan_from_sample(job, config) if has_auto_options(config) else build_plan(config, job.data)


def resolve_plan_from_sample(job: AdaptJob, config: UpdateOptions) -> AdaptPlan:
    rows = job.data.train
    proxy_options = build_proxy_options(config)
    scoring = build_loss_scoring(config)
    # A small phase is scored completely, and the update then uses those scores.
    is_every_row = rows.count <= 2 * SAMPLE_ROW_COUNT and get_criterion(resolve_criterion(config)).scoring == "capt"
    if not is_every_row:
        rows = Rows.from_table(rows.name, sample_rows(rows, SAMPLE_ROW_COUNT, config.seed))
    models = {"stale": job.stale_model, "proxy": train_proxy(job, proxy_options)}
    scores = score_rows(job, "scores" if is_every_row else "probe", rows, models, scoring)

    explanation = _explain_sample(job, config, scores, is_every_row)
    logger.info("plan: %s", explanation["reason"])
    resolved_config = config.model_copy(update={name: explanation[name] for name in ("criterion", "budget")})
    plan = replace(build_plan(resolved_config, job.data), proxy_training=proxy_options, explanation=explanation)
    if explanation["recipe"] != config.recipe:
        plan = replace(plan, training=disable_training(config), holdout=job.data.full_holdout)
    return replace(plan, scoring=scoring) if is_every_row else plan


def _explain_sample(job: AdaptJob, config: UpdateOptions, scores: Rows, is_every_row: bool) -> Result:
    data, recipe = job.data, RECIPES[config.recipe]
    label_noise = None
    if data.recent.count >= MIN_PROXY_ROW_COUNT or config.wrong_share is not None:
        label_noise = estimate_noise_from_scores(scores, get_label_noise_rate(config, data))
    statistics = SampleStatistics.from_losses(
        *extract_losses(scores, scores.read_table(LOSS_COLUMNS)), label_noise[0] if label_noise else None
    )
    budget = statistics.budget if config.budget == AUTO else config.budget
    criterion = resolve_criterion(config)
    selected_count = resolve_budget(budget, data.train.count)
    recipe_name = config.recipe
    if _can_skip_fine_tuning(job, config) and not statistics.is_fine_tuning_useful:
        # Rows are still selected, without further scoring, so that `export` can write them.
        recipe_name, criterion = "memory", criterion if is_every_row else "random"
        reason = (
            f"Refresh the memory without fine-tuning: the proxy lowers the loss by less than {MIN_PROXY_GAIN:.0%}. "
            "To fine-tune regardless, set a budget or a criterion."
        )
    elif recipe.samples_criterion and config.criterion == AUTO:
        shares_prefixes = select_packing(data.task.sources[0].config, config.attention != "padded") is Packing.TREE
        criterion, justification = statistics.choose_criterion(
            is_every_row, data.task.output_size == 2, shares_prefixes
        )
        reason = f"Select {selected_count:,} rows by criterion {criterion}: {justification}."
    elif recipe.selects_rows:
        reason = f"Select {selected_count:,} rows by criterion {criterion}."
    else:
        reason = "Train on every row."
    sample = statistics._asdict()
    return {"recipe": recipe_name, "criterion": criterion, "budget": budget, "reason": reason, "sample": sample}


def _can_skip_fine_tuning(job: AdaptJob, config: UpdateOptions) -> bool:
    data = job.data
    has_budget = "budget" in config.model_fields_set and config.budget != AUTO
    is_requested = has_budget or config.criterion != AUTO or data.replay or not RECIPES[config.recipe].selects_rows
    if is_requested or not data.uses_memory or data.recent.count < MIN_PROXY_ROW_COUNT:
        return False
    weights = RetrievalMemory.load(job.find_model(job.stale_model).directory, includes_rows=False).weights
    return not weights or weights.values["model"] >= MIN_MODEL_WEIGHT


def build_plan(config: UpdateOptions, data: PhaseData) -> AdaptPlan:
    """Return the plan for `config`, in which any `auto` option has its default value."""
    recipe = RECIPES[config.recipe]
    scoring = selection = replay_scoring = replay_selection = None
    if recipe.selects_rows:
        criterion = resolve_criterion(config)
        scoring = _build_scoring(config, criterion, data)
        overrides: dict[str, object] = {"criterion": criterion}
        if config.budget == AUTO:
            overrides["budget"] = SelectionOptions().budget
        if NOISE_MASK_PARAMETER in get_criterion(criterion).parameters:
            overrides["wrong_share"] = get_label_noise_rate(config, data)
        selection = SelectionOptions.parse(config.get_values(SelectionOptions) | overrides)
    if data.replay and config.replay_budget:
        criterion = resolve_criterion(config, config.replay_criterion)
        replay_scoring = _build_scoring(config, criterion, data)
        overrides = {"criterion": criterion, "budget": config.replay_budget}
        replay_selection = SelectionOptions.parse(config.get_values(SelectionOptions) | overrides)
    memory_options = MemoryOptions.parse(config.get_values(MemoryOptions))
    needs_proxy = any(spec and not spec.influence for spec in (scoring, replay_scoring))
    return AdaptPlan(
        recipe_name=config.recipe,
        proxy_training=build_proxy_options(config) if needs_proxy else None,
        scoring=scoring,
        selection=selection,
        replay_scoring=replay_scoring,
        replay_selection=replay_selection,
        training=build_training_options(config),
        final_epoch_count=config.val_epochs if recipe.extends_algorithm and not data.uses_memory else 0,
        calibrates=recipe.extends_algorithm and config.recount and not data.uses_memory,
        memory=memory_options if data.uses_memory or not config.memory_rows else None,
        # Scores depend on the recent rows, so evaluating on those would favour the rows that the scores selected.
        holdout=data.holdout if scoring or replay_scoring else data.full_holdout,
        model_selection=ModelSelectionOptions.parse(config.get_values(ModelSelectionOptions)),
        inference=InferenceOptions.parse(config.get_values(InferenceOptions)),
    )


def validate_config(config: UpdateOptions, data: PhaseData) -> None:
    """Raise `InputError` now for any option that a later stage would reject on `data`."""
    get_criterion(resolve_criterion(config))
    plan = build_plan(config, data)
    for selection, rows in ((plan.selection, data.train), (plan.replay_selection, data.replay)):
        if selection and rows:
            criterion = get_criterion(selection.criterion)
            score_columns = (
                [INFLUENCE_COLUMNS[criterion.scoring]] if criterion.scoring in INFLUENCE_COLUMNS else SCORE_COLUMNS
            )
            rows.validate_columns_present(*(name for name in criterion.columns if name not in score_columns))
            resolve_budget(selection.budget, rows.count)
    if not (RECIPES[config.recipe].trains or data.uses_memory):
        raise InputError(
            f"recipe={config.recipe!r} requires the recommend task and its default recommender, pooled; "
            "no other model has a retrieval memory"
        )
    if data.uses_memory or (plan.calibrates and isinstance(data.task, SupportsCalibration)):
        _validate_row_order(data)
    data.task.get_evaluation_encoders(config.exclude_seen)
    if config.selection_metric:
        validate_holdout_metric("selection_metric", config.selection_metric, data)
    resolve_training_defaults(config, data.task)


def validate_holdout_metric(option_name: str, metric: str, data: PhaseData) -> None:
    if metric not in (metrics := data.task.get_available_metrics(data.holdout or data.recent)):
        raise InputError(f"{option_name}={metric!r} is not available; the holdout set supports {', '.join(metrics)}")


def _validate_row_order(data: PhaseData) -> None:
    try:
        compute_row_ages([data.all_train, data.validation])
    except RowOrderError as error:
        raise InputError(
            f"{error}\nThe update weights rows by recency; convert them with `capt-ray prepare`, or pass --no-recount"
        ) from None


def has_auto_options(config: UpdateOptions) -> bool:
    """Return whether a sample must be scored before the plan is final."""
    recipe = RECIPES[config.recipe]
    return (recipe.samples_criterion and config.criterion == AUTO) or (recipe.selects_rows and config.budget == AUTO)


def resolve_criterion(config: UpdateOptions, override: str | None = None) -> str:
    criterion = override or config.criterion
    return RECIPES[config.recipe].default_criterion if criterion == AUTO else criterion


def get_label_noise_rate(config: UpdateOptions, data: PhaseData) -> float:
    return data.label_noise_rate if config.wrong_share is None else config.wrong_share


def build_training_options(config: UpdateOptions) -> TrainingOptions:
    """Negatives from the selected rows are part of CAPT, so other criteria default to τ = 0."""
    uses_tau = resolve_criterion(config) == "capt" or "tau" in config.model_fields_set
    options = TrainingOptions.parse(config.get_values(TrainingOptions) | ({} if uses_tau else {"tau": 0}))
    return options if RECIPES[config.recipe].trains else disable_training(options)


def disable_training(options: TrainingOptions) -> TrainingOptions:
    """Return options that only load and save a model. They omit what has no effect then, so that caching ignores it."""
    kept_values = options.get_values(EngineOptions, DistributedOptions)
    return TrainingOptions.parse(kept_values | {"epochs": 0, "lora_rank": options.lora_rank})


def build_proxy_options(config: UpdateOptions) -> TrainingOptions:
    layer_fraction = min(config.tuned_layers, RECIPES[config.recipe].max_proxy_layer_fraction)
    # τ has no effect on the proxy. Fixing it keeps a new τ from invalidating the proxy and the scores.
    defaults = {"epochs": config.val_epochs or 1, "tau": 0, "kl": 0, "tuned_layers": layer_fraction}
    return parse_nested_training("proxy_settings", config.get_values(TrainingOptions) | defaults, config.proxy_settings)


def build_warm_up_options(config: UpdateOptions) -> TrainingOptions:
    return config.parse_warm_up(config.get_values(TrainingOptions) | {"tau": 0})


def _build_scoring(config: UpdateOptions, criterion_name: str, data: PhaseData) -> ScoringSpec | None:
    if not (scoring_criterion := get_criterion(criterion_name).scoring):
        return None
    if scoring_criterion not in INFLUENCE_COLUMNS:
        return build_loss_scoring(config)
    warm_up = build_warm_up_options(config) if scoring_criterion == "less" else None
    gradients = GradientOptions.parse(config.get_values(GradientOptions))
    influence = InfluenceSpec(scoring_criterion, data.recent, gradients, config.seed, warm_up)
    return ScoringSpec(InferenceOptions.parse(config.get_values(InferenceOptions)), influence)


def build_loss_scoring(config: UpdateOptions) -> ScoringSpec:
    options = InferenceOptions.parse(config.get_values(InferenceOptions))
    if not RECIPES[config.recipe].samples_negatives:
        return ScoringSpec(options)
    proxy_options = build_proxy_options(config)  # which a sweep holds fixed
    return ScoringSpec(options, negatives=SeededNegatives(proxy_options.negatives, proxy_options.seed))
