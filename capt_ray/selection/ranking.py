"""Ranking and sampling of rows on the driver, in a few passes over their files and a few bytes per row."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from capt_ray.config.options import SelectionOptions
from capt_ray.data.columns import GENERATED_COLUMNS, LOSS_COLUMNS, factorize_values, normalize_ids, parse_numeric_column
from capt_ray.data.rows import Rows, compute_row_hashes
from capt_ray.data.splits import get_group_ids
from capt_ray.selection.criteria import (
    CONTEXT_VALUE_PARAMETER,
    CONVERSATION_VALUE_PARAMETER,
    NOISE_MASK_PARAMETER,
    RANDOM_VALUE_PARAMETER,
    REDUNDANCY_MASK_PARAMETER,
    compute_importance,
    compute_top_k_mask,
    get_criterion,
    resolve_budget,
)
from capt_ray.selection.diagnostics import ClassThresholds
from capt_ray.selection.grouping import GroupKeys, compute_group_keys, compute_group_values, flag_redundant_rows
from capt_ray.selection.label_noise import (
    MAX_SAMPLE_SIZE,
    estimate_label_noise,
    estimate_noise_rate_from_rarity,
    flag_noisy_labels,
)
from capt_ray.storage.artifacts import read_manifest

GROUP_PARAMETERS = {CONTEXT_VALUE_PARAMETER, CONVERSATION_VALUE_PARAMETER, REDUNDANCY_MASK_PARAMETER}


def compute_selection_mask(scores: Rows, options: SelectionOptions) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's ranking value, and the mask of the selected rows."""
    values = compute_ranking_values(scores, options)
    candidate_count = int(np.isfinite(values).sum())
    if not candidate_count:
        return values, np.zeros(len(values), bool)
    selected_count = resolve_budget(options.budget, candidate_count)
    return values, compute_top_k_mask(values, selected_count, partial(read_identity_keys, scores))


def compute_ranking_values(scores: Rows, options: SelectionOptions) -> np.ndarray:
    """Return the value of `options.criterion` for each row."""
    criterion = get_criterion(options.criterion)
    # The stored importance column was computed with the default δ, which `options.delta` may override.
    should_recompute_importance = "importance" in criterion.columns and has_losses(scores)
    columns = list({*criterion.columns, *LOSS_COLUMNS}) if should_recompute_importance else criterion.columns
    row_arguments = _compute_row_arguments(scores, criterion.parameters, options)
    if not columns:
        return criterion.compute_values(row_arguments | {"delta": options.delta}, scores.count)

    # A plugin may compare a row with all the others, so it receives all rows in one call.
    batches = (
        [(scores.read_table(columns), slice(None))]
        if criterion.source_fingerprint
        else iterate_batches(scores, columns)
    )
    values = []
    for table, row_slice in batches:
        arguments = {name: parse_numeric_column(table, name, scores.name) for name in criterion.columns}
        if should_recompute_importance:
            arguments["importance"] = compute_importance(*extract_losses(scores, table), options.delta)
        arguments |= {name: array[row_slice] for name, array in row_arguments.items()}
        values.append(criterion.compute_values(arguments | {"delta": options.delta}, len(table)))
    return np.concatenate(values)


def _compute_row_arguments(scores: Rows, parameters: Sequence[str], options: SelectionOptions) -> dict[str, np.ndarray]:
    """Return the values of those `parameters` that have one entry per row, but are not columns."""
    arguments = {}
    if NOISE_MASK_PARAMETER in parameters:
        noise_estimate = estimate_noise_from_scores(scores, options.wrong_share or 0)
        is_noisy = flag_noisy_labels(*noise_estimate) if noise_estimate else np.zeros(scores.count, bool)
        arguments[NOISE_MASK_PARAMETER] = is_noisy
    if GROUP_PARAMETERS.intersection(parameters):
        chunks = [
            [
                _hash_to_unit_interval(keys, options.seed)
                for keys in compute_group_keys(table, _compute_identity_keys(table))
            ]
            for table in scores.iterate_tables()
        ]
        hashes = GroupKeys(*np.concatenate(chunks, axis=1))
        arguments[RANDOM_VALUE_PARAMETER] = hashes.row
        arguments[REDUNDANCY_MASK_PARAMETER] = flag_redundant_rows(hashes)
        for name, group_hashes in (
            (CONTEXT_VALUE_PARAMETER, hashes.context),
            (CONVERSATION_VALUE_PARAMETER, hashes.conversation),
        ):
            if name in parameters:
                arguments[name] = compute_group_values(group_hashes, hashes)
    elif RANDOM_VALUE_PARAMETER in parameters:
        arguments[RANDOM_VALUE_PARAMETER] = np.concatenate(
            [_hash_to_unit_interval(_compute_identity_keys(table), options.seed) for table in scores.iterate_tables()]
        )
    return arguments


def sample_rows(rows: Rows, max_count: int, seed: int) -> pa.Table:
    """Return a uniform random sample of at most `max_count` rows. The sample does not depend on the row order."""
    options = SelectionOptions(criterion="random", seed=seed).model_copy(update={"budget": min(max_count, rows.count)})
    _, is_sampled = compute_selection_mask(rows, options)
    return pa.concat_tables(table.filter(is_sampled[row_slice]) for table, row_slice in iterate_batches(rows))


def estimate_noise_from_scores(scores: Rows, prior_noise_rate: float) -> tuple[float, np.ndarray] | None:
    """Apply `estimate_label_noise` to `scores`.

    Return None unless `score` wrote these rows and recorded the number of possible labels (`choices`).
    """
    manifest = scores.location and read_manifest(scores.location)
    if not (manifest and has_losses(scores)):
        return None
    catalogue_size = manifest["result"].get("choices")
    if not catalogue_size:
        return None
    table = scores.read_table([*LOSS_COLUMNS, "item_id"])
    item_codes = factorize_values(normalize_ids(table["item_id"]))
    return estimate_label_noise(*extract_losses(scores, table), item_codes, catalogue_size, prior_noise_rate)


def estimate_prior_noise_rate(rows: Rows, trusted_rows: Rows, catalogue_size: int) -> float:
    """Estimate the label noise rate of `rows` without a model, by comparing their labels with `trusted_rows`."""
    samples = [sample_rows(rows, MAX_SAMPLE_SIZE, 0), sample_rows(trusted_rows, MAX_SAMPLE_SIZE, 0)]
    item_ids = pa.chunked_array(
        [chunk for sample in samples for chunk in normalize_ids(sample["item_id"]).fill_null("").chunks]
    )
    group_ids = pa.chunked_array(map(get_group_ids, samples), pa.large_string())
    is_trusted = np.arange(len(item_ids)) >= len(samples[0])
    item_count = max(catalogue_size, len(item_ids.unique()))
    return estimate_noise_rate_from_rarity(
        factorize_values(item_ids), factorize_values(group_ids), is_trusted, item_count
    )


def has_losses(scores: Rows) -> bool:
    return set(LOSS_COLUMNS) <= set(scores.columns)


def extract_losses(scores: Rows, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Return (loss_target, loss_proxy) from `table`, which was read from `scores`."""
    target_column, proxy_column = LOSS_COLUMNS
    return parse_numeric_column(table, target_column, scores.name), parse_numeric_column(
        table, proxy_column, scores.name
    )


def compute_class_thresholds(scores: Rows) -> ClassThresholds:
    _, proxy_column = LOSS_COLUMNS
    chunks = [
        parse_numeric_column(table, proxy_column, scores.name).astype(np.float32)
        for table in scores.iterate_tables([proxy_column])
    ]
    return ClassThresholds.from_proxy_losses(np.concatenate(chunks))


def read_identity_keys(rows: Rows, mask: np.ndarray) -> list[bytes]:
    """Return the identity keys of the rows in `mask`."""
    return [
        key
        for table, row_slice in iterate_batches(rows)
        for key in _compute_identity_keys(table.filter(mask[row_slice]))
    ]


def iterate_batches(rows: Rows, columns: Sequence[str] | None = None) -> Iterator[tuple[pa.Table, slice]]:
    """Yield each table of `rows` with the slice of row indices that it covers."""
    start = 0
    for table in rows.iterate_tables(columns):
        yield table, slice(start, start + len(table))
        start += len(table)


def _compute_identity_keys(table: pa.Table) -> list[bytes]:
    """Return each row's id, or a hash of its content if it has no id. A key does not depend on the row's position."""
    table = table.select([name for name in table.column_names if name not in GENERATED_COLUMNS] or LOSS_COLUMNS)
    if "id" not in table.column_names:
        return compute_row_hashes(table)
    row_ids = normalize_ids(table["id"])
    content_hashes = iter(compute_row_hashes(table.filter(row_ids.is_null())))
    return [row_id.encode() if row_id else next(content_hashes) for row_id in row_ids.to_pylist()]


def _hash_to_unit_interval(keys: list[bytes], seed: int) -> np.ndarray:
    """Return a uniform value in [0, 1) per key, from the top 53 bits of its seeded hash."""
    digests = b"".join(hashlib.blake2b(key, digest_size=8, key=b"%d" % seed).digest() for key in keys)
    return (np.frombuffer(digests, "<u8") >> 11) / 2**53
