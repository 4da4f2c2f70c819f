# Written by tools/generate.py; change capt_ray/config.py, and run `make generated`.

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, Literal

from capt_ray.api import Result as Result
from capt_ray.errors import CaptRayError as CaptRayError
from capt_ray.errors import InputError as InputError
from capt_ray.inference.ranker import Ranker as Ranker
from capt_ray.inference.recommender import Recommender as Recommender
from capt_ray.tasks.recommend.encoder import Wording as Wording
from capt_ray.tasks.recommend.model import RecommendModel as RecommendModel

type _Path = str | PathLike[str]
# A path, an Arrow table, a pandas frame, a Ray dataset or a Hugging Face data set.
type _Rows = object

def demo(*, out: _Path = ..., model: _Path = ...) -> Result:
    """Adapt a small pretrained model to a generated sample.

    Args:
        out: Output folder. Default: runs/demo.
        model: The pretrained backbone. Default: sentence-transformers/all-MiniLM-L6-v2.
    """

def prepare(
    format: str,
    path: _Rows,
    out: _Path,
    *,
    columns: Mapping[str, str] | str = ...,
    items: _Rows = ...,
    items_columns: dict[str, str] = ...,
    phases: int | str | list[str] | None = ...,
    date_order: Literal["auto", "dmy", "mdy", "ymd"] = ...,
    column_names: list[str] = ...,
    delimiter: str | None = ...,
    encoding: str | None = ...,
    items_column_names: list[str] = ...,
    items_delimiter: str | None = ...,
    items_encoding: str | None = ...,
    task: Literal["auto", "recommend", "preference", "text"] = ...,
    keep_repeats: bool = ...,
    newest_first: bool | None = ...,
    like: float | None = ...,
    least_events: int = ...,
    reuse: bool = ...,
) -> Result:
    """Turn a log of your own, or a public data set, into a catalogue and time-ordered phases.

    Args:
        format: table for a log of your own; redial, reddit, inspired, movietweetings, movielens, amazon; or
            module:function.
        path: A file, folder, glob, archive or URL.
        out: Output folder: new, empty, or written by the same command before.
        columns: For table: which of your columns holds what, as in
            time=Date,context=Chat,user_id=user.id,title=Film.
        items: For table: your catalogue. Default: made from the log.
        items_columns: For table: which of the catalogue's columns holds what, as in item_id=sku,title=name.
            Default: as columns.
        phases: A number of equal phases; day, week, month, quarter or year; or the dates on which new ones begin.
            Each is split 8:1:1 into train, val and test. Default: 2, or for preference 10.
        date_order: How to read 01/02/2024; auto takes the order that fits every date, and asks if several do.
            Default: auto.
        column_names: The names of the leading columns of a log that has no header, as in
            user_id,item_id,rating,time.
        delimiter: The log's delimiter, such as tab, | or ::. With it a file may have any suffix. Default: , ; tab
            or |, as fits.
        encoding: The log's text encoding, such as latin-1, cp1252 or utf-16. Default: UTF-8.
        items_column_names: As column_names, for the catalogue.
        items_delimiter: As delimiter, for the catalogue.
        items_encoding: As encoding, for the catalogue.
        task: The rows to make; auto is recommend if the log names items. Default: auto.
        keep_repeats: Keep rows whose item the conversation or the user's history has already named. Default: False.
        newest_first: Whether messages of one conversation and one time are listed backwards. Default: as the other
            times show.
        like: For preference, the lowest rating that is a like. Default: 8 (movietweetings), 4 (movielens) or 5
            (amazon).
        least_events: For preference, the events that a user and an item must have, counted once before any is left
            out. Default: 20.
        reuse: Keep an earlier output whose inputs and settings match, instead of computing it again. Default: True.
    """

def train(
    model: _Path,
    data: _Rows,
    out: _Path,
    *,
    items: _Rows = ...,
    reindex: bool = ...,
    epochs: int = ...,
    batch_size: int = ...,
    learning_rate: float | None = ...,
    item_learning_rate: float = ...,
    lora_rank: int | None = ...,
    tuned_layers: float = ...,
    negatives: int = ...,
    tau: float = ...,
    kl: float = ...,
    optimizer: Literal["adamw", "sgd"] = ...,
    max_grad_norm: float = ...,
    workers: int | None = ...,
    accumulation: int = ...,
    zero_stage: int = ...,
    offload: Literal["none", "optimizer", "all"] = ...,
    gradient_checkpointing: bool = ...,
    checkpoint_seconds: float = ...,
    seed: int = ...,
    device: Literal["auto", "cpu", "cuda"] = ...,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = ...,
    attention: Literal["auto", "blocks", "flex", "padded"] = ...,
    pack_tokens: int | None = ...,
    max_length: int | None = ...,
    chat_template: bool = ...,
    wait: float = ...,
    recommender: str | None = ...,
    recommender_settings: dict[str, Any] = ...,
    reuse: bool = ...,
    history: _Rows = ...,
) -> Result:
    """Fine-tune a model, weighted if the rows come from select.

    Args:
        model: A Hugging Face id or folder, a PEFT adapter, or a model that train wrote.
        data: Rows: Parquet, JSON Lines or CSV, as a file, a folder, a glob or a URI.
        out: Output folder: new, empty, or written by the same command before.
        items: The catalogue (item_id, title; optional description, vector, active). Default: the model's own.
        reindex: For rta: train only the aggregator, on the titles that the language model itself gives for these
            contexts. Default: False.
        epochs: Passes over the training rows. Default: 2.
        batch_size: Rows per optimiser step, over all workers. Default: 32.
        learning_rate: Peak rate for the backbone. Default: 2e-4 * sqrt(4096 / hidden size) with LoRA, a tenth of
            that without.
        item_learning_rate: Peak rate for item residuals; item biases take 100 times this, and a recommender's other
            weights a tenth. Default: 0.003.
        lora_rank: Rank of the adapter; 0 trains all weights. Default: as the model was trained here, else 16.
        tuned_layers: Share of the backbone's layers that are trained, counted from the top; at least one layer.
            Default: 1.0.
        negatives: Negative items per step, at most: the uniform ones never outnumber the catalogue. Default: 16384.
        tau: Share of the negatives drawn from the selected rows' items. Updates by other criteria than capt default
            to 0. Default: 0.2.
        kl: Weight of KL(new model, old model) in the loss. It takes a second copy of the model, and two more
            passes. Default: 0.
        optimizer: The optimiser. Default: adamw.
        max_grad_norm: Gradient clipping; 0 turns it off. Default: 5.0.
        workers: Training workers. Default: one per GPU, or one on CPUs.
        accumulation: Parts into which a worker splits its share of a step, at least; pack_tokens splits it further.
            Default: 1.
        zero_stage: DeepSpeed ZeRO stage, 0 to 3. Default: 2.
        offload: What to keep in host memory: the optimiser's state (ZeRO 1 to 3), or that and the weights (ZeRO 3).
            Default: none.
        gradient_checkpointing: Recompute activations in the backward pass, to save memory. Default: False.
        checkpoint_seconds: Seconds between the checkpoints from which a stopped run resumes; more if they would
            take 5% of the time. Default: 60.
        seed: Seeds the adapter, the row order, the negatives and the criteria that draw rows. Default: 0.
        device: Where models run; auto takes the GPUs if there are any. Default: auto.
        dtype: Precision; auto is bfloat16 if the hardware has it and the model is accurate in it, else float32.
            Default: auto.
        attention: How sequences are run; auto packs them (flex on GPUs, blocks on CPUs) where the architecture
            allows. Default: auto.
        pack_tokens: Tokens per forward pass, which bounds memory. Default: 2,048 on CPUs; on GPUs 16,384, or 8,192
            to train.
        max_length: Tokens kept per row. Default: what the model was trained with here, else 256 (recommend) or
            4,096.
        chat_template: Put text rows through the tokenizer's chat template, if it has one. Default: True.
        wait: Seconds to wait for machines that the cluster lacks or has lost, as an autoscaler brings them.
            Default: 0.
        recommender: pooled, pecrs, reficr, rta or module:Class; for preference stream, recicl, tallrec or binllm.
            Default: as the model was trained, else the first.
        recommender_settings: The recommender's own, such as {reranked: 50}. Default: as the model was trained.
        reuse: Keep an earlier output whose inputs and settings match, instead of computing it again. Default: True.
        history: Earlier events, for preference rows. Default: events.parquet, if the rows are in a folder that
            prepare wrote.
    """

def score(
    target: _Path,
    proxy: _Path | None = ...,
    data: _Rows = ...,
    out: _Path = ...,
    *,
    items: _Rows = ...,
    val: _Rows = ...,
    criterion: str = ...,
    seed: int = ...,
    gradient_rows: int = ...,
    warm_up_share: float = ...,
    warm_up_settings: dict[str, Any] = ...,
    projection: int = ...,
    actors: int | None = ...,
    gpus_per_actor: int | None = ...,
    block_rows: int = ...,
    compile: bool | None = ...,
    quantize: Literal["none", "int8", "fp8"] = ...,
    device: Literal["auto", "cpu", "cuda"] = ...,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = ...,
    attention: Literal["auto", "blocks", "flex", "padded"] = ...,
    pack_tokens: int | None = ...,
    max_length: int | None = ...,
    chat_template: bool = ...,
    wait: float = ...,
    recommender: str | None = ...,
    recommender_settings: dict[str, Any] = ...,
    reuse: bool = ...,
    history: _Rows = ...,
) -> Result:
    """Compute each row's loss under both models and its importance, or its influence by less or greats.

    Args:
        target: The stale model, which gives L_t.
        proxy: The model that has seen the validation rows, which gives L_p. Required, except by less and greats.
        data: Rows: Parquet, JSON Lines or CSV, as a file, a folder, a glob or a URI.
        out: Output folder: new, empty, or written by the same command before.
        items: The catalogue (item_id, title; optional description, vector, active). Default: the model's own.
        val: The validation rows, which less and greats take in place of a proxy.
        criterion: How rows are ranked: capt, drawn, rho, maxloss, random, less, greats, or your own as
            module:function. Default: capt.
        seed: Seeds the adapter, the row order, the negatives and the criteria that draw rows. Default: 0.
        gradient_rows: Validation rows, at most, with whose gradients less and greats compare each row's. Default:
            4096.
        warm_up_share: Share of the rows on which less warms up its adapter. Default: 0.05.
        warm_up_settings: Training settings for that warm-up. Each of its epochs, 4 by default, costs a backward
            pass over every row.
        projection: Dimensions to which less projects a gradient. Default: 8192.
        actors: Scoring actors. Default: as many as the GPUs allow, or on CPUs one per one to four cores.
        gpus_per_actor: GPUs of one machine among which an actor divides its models' layers. Default: the fewest
            that hold them.
        block_rows: Rows handed to an actor at a time. Default: 1024.
        compile: Fuse the layers' elementwise work with torch.compile. Default: when the job is long enough to repay
            it.
        quantize: Run the layers' products in 8 bits, which changes the losses; needs the quantize extra, and fp8 a
            GPU. Default: none.
        device: Where models run; auto takes the GPUs if there are any. Default: auto.
        dtype: Precision; auto is bfloat16 if the hardware has it and the model is accurate in it, else float32.
            Default: auto.
        attention: How sequences are run; auto packs them (flex on GPUs, blocks on CPUs) where the architecture
            allows. Default: auto.
        pack_tokens: Tokens per forward pass, which bounds memory. Default: 2,048 on CPUs; on GPUs 16,384, or 8,192
            to train.
        max_length: Tokens kept per row. Default: what the model was trained with here, else 256 (recommend) or
            4,096.
        chat_template: Put text rows through the tokenizer's chat template, if it has one. Default: True.
        wait: Seconds to wait for machines that the cluster lacks or has lost, as an autoscaler brings them.
            Default: 0.
        recommender: pooled, pecrs, reficr, rta or module:Class; for preference stream, recicl, tallrec or binllm.
            Default: as the model was trained, else the first.
        recommender_settings: The recommender's own, such as {reranked: 50}. Default: as the model was trained.
        reuse: Keep an earlier output whose inputs and settings match, instead of computing it again. Default: True.
        history: Earlier events, for preference rows. Default: events.parquet, if the rows are in a folder that
            prepare wrote.
    """

def select(
    scores: _Rows,
    out: _Path,
    *,
    budget: float | str = ...,
    weighting: bool = ...,
    delta: float = ...,
    wrong_share: float | None = ...,
    criterion: str = ...,
    seed: int = ...,
    reuse: bool = ...,
) -> Result:
    """Keep the most important rows, with their weights.

    Args:
        scores: What score wrote, or any rows with the columns that the criterion reads.
        out: Output folder: new, empty, or written by the same command before.
        budget: Rows to keep: a share (0.3 or 30%) or a count (5000). Default: 0.3.
        weighting: Weight each row that capt keeps by its importance. The other criteria give equal weights.
            Default: True.
        delta: The δ of L_t / (L_p + δ). Default: 0.01.
        wrong_share: Share of the labels that drawn should expect to be wrong. Default: in an update, what val
            suggests; else 0.
        criterion: How rows are ranked: capt, drawn, rho, maxloss, random, less, greats, or your own as
            module:function. Default: capt.
        seed: Seeds the adapter, the row order, the negatives and the criteria that draw rows. Default: 0.
        reuse: Keep an earlier output whose inputs and settings match, instead of computing it again. Default: True.
    """

def evaluate(
    model: _Path,
    data: _Rows,
    *,
    items: _Rows = ...,
    actors: int | None = ...,
    gpus_per_actor: int | None = ...,
    block_rows: int = ...,
    compile: bool | None = ...,
    quantize: Literal["none", "int8", "fp8"] = ...,
    device: Literal["auto", "cpu", "cuda"] = ...,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = ...,
    attention: Literal["auto", "blocks", "flex", "padded"] = ...,
    pack_tokens: int | None = ...,
    max_length: int | None = ...,
    chat_template: bool = ...,
    wait: float = ...,
    recommender: str | None = ...,
    recommender_settings: dict[str, Any] = ...,
    history: _Rows = ...,
) -> Result:
    """Measure a model's loss and ranking quality.

    Args:
        model: A Hugging Face id or folder, a PEFT adapter, or a model that train wrote.
        data: Rows: Parquet, JSON Lines or CSV, as a file, a folder, a glob or a URI.
        items: The catalogue (item_id, title; optional description, vector, active). Default: the model's own.
        actors: Scoring actors. Default: as many as the GPUs allow, or on CPUs one per one to four cores.
        gpus_per_actor: GPUs of one machine among which an actor divides its models' layers. Default: the fewest
            that hold them.
        block_rows: Rows handed to an actor at a time. Default: 1024.
        compile: Fuse the layers' elementwise work with torch.compile. Default: when the job is long enough to repay
            it.
        quantize: Run the layers' products in 8 bits, which changes the losses; needs the quantize extra, and fp8 a
            GPU. Default: none.
        device: Where models run; auto takes the GPUs if there are any. Default: auto.
        dtype: Precision; auto is bfloat16 if the hardware has it and the model is accurate in it, else float32.
            Default: auto.
        attention: How sequences are run; auto packs them (flex on GPUs, blocks on CPUs) where the architecture
            allows. Default: auto.
        pack_tokens: Tokens per forward pass, which bounds memory. Default: 2,048 on CPUs; on GPUs 16,384, or 8,192
            to train.
        max_length: Tokens kept per row. Default: what the model was trained with here, else 256 (recommend) or
            4,096.
        chat_template: Put text rows through the tokenizer's chat template, if it has one. Default: True.
        wait: Seconds to wait for machines that the cluster lacks or has lost, as an autoscaler brings them.
            Default: 0.
        recommender: pooled, pecrs, reficr, rta or module:Class; for preference stream, recicl, tallrec or binllm.
            Default: as the model was trained, else the first.
        recommender_settings: The recommender's own, such as {reranked: 50}. Default: as the model was trained.
        history: Earlier events, for preference rows. Default: events.parquet, if the rows are in a folder that
            prepare wrote.
    """

def predict(
    model: _Path,
    *,
    context: str | list[dict[str, Any]] | None = ...,
    user: str | None = ...,
    candidates: Iterable[str] = ...,
    data: _Rows = ...,
    out: _Path | None = ...,
    reply: bool = ...,
    top: int = ...,
    exclude: Iterable[str] = ...,
    exclude_seen: bool = ...,
    actors: int | None = ...,
    gpus_per_actor: int | None = ...,
    block_rows: int = ...,
    compile: bool | None = ...,
    quantize: Literal["none", "int8", "fp8"] = ...,
    device: Literal["auto", "cpu", "cuda"] = ...,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = ...,
    attention: Literal["auto", "blocks", "flex", "padded"] = ...,
    pack_tokens: int | None = ...,
    max_length: int | None = ...,
    chat_template: bool = ...,
    wait: float = ...,
    recommender: str | None = ...,
    recommender_settings: dict[str, Any] = ...,
    history: _Rows = ...,
    items: _Rows = ...,
    reuse: bool = ...,
) -> Result:
    """Recommend items for one conversation or user, or answer many rows.

    Args:
        model: A model that train, adapt or export wrote.
        context: One conversation to answer in process.
        user: One user for whom a preference model ranks items in process, after the events of history.
        candidates: Ids of the items to rank for that user, separated by commas. Default: all that the user has not
            rated.
        data: Rows to answer on Ray Data; needs out.
        out: Output folder for the answers to data.
        reply: Also write a reply that recommends the best item, with pecrs or reficr. Default: False.
        top: Items per answer. Default: 10.
        exclude: Ids of items never to recommend, separated by commas.
        exclude_seen: Leave out the items whose titles a conversation names, and those in its row's seen column.
            Default: False.
        actors: Scoring actors. Default: as many as the GPUs allow, or on CPUs one per one to four cores.
        gpus_per_actor: GPUs of one machine among which an actor divides its models' layers. Default: the fewest
            that hold them.
        block_rows: Rows handed to an actor at a time. Default: 1024.
        compile: Fuse the layers' elementwise work with torch.compile. Default: when the job is long enough to repay
            it.
        quantize: Run the layers' products in 8 bits, which changes the losses; needs the quantize extra, and fp8 a
            GPU. Default: none.
        device: Where models run; auto takes the GPUs if there are any. Default: auto.
        dtype: Precision; auto is bfloat16 if the hardware has it and the model is accurate in it, else float32.
            Default: auto.
        attention: How sequences are run; auto packs them (flex on GPUs, blocks on CPUs) where the architecture
            allows. Default: auto.
        pack_tokens: Tokens per forward pass, which bounds memory. Default: 2,048 on CPUs; on GPUs 16,384, or 8,192
            to train.
        max_length: Tokens kept per row. Default: what the model was trained with here, else 256 (recommend) or
            4,096.
        chat_template: Put text rows through the tokenizer's chat template, if it has one. Default: True.
        wait: Seconds to wait for machines that the cluster lacks or has lost, as an autoscaler brings them.
            Default: 0.
        recommender: pooled, pecrs, reficr, rta or module:Class; for preference stream, recicl, tallrec or binllm.
            Default: as the model was trained, else the first.
        recommender_settings: The recommender's own, such as {reranked: 50}. Default: as the model was trained.
        history: Earlier events, for preference rows. Default: events.parquet, if the rows are in a folder that
            prepare wrote.
        items: The catalogue (item_id, title; optional description, vector, active). Default: the model's own.
        reuse: Keep an earlier output whose inputs and settings match, instead of computing it again. Default: True.
    """

def adapt(
    config: _Path | None = ...,
    *,
    model: _Path = ...,
    data: _Path = ...,
    out: _Path = ...,
    items: _Rows = ...,
    dry_run: bool = ...,
    replay: _Rows = ...,
    recipe: Literal["default", "published", "full"] = ...,
    criterion: str = ...,
    budget: float | str = ...,
    recount: bool = ...,
    val_epochs: int = ...,
    proxy_settings: dict[str, Any] = ...,
    replay_budget: float | str | None = ...,
    replay_criterion: str | None = ...,
    weighting: bool = ...,
    delta: float = ...,
    wrong_share: float | None = ...,
    gradient_rows: int = ...,
    warm_up_share: float = ...,
    warm_up_settings: dict[str, Any] = ...,
    projection: int = ...,
    actors: int | None = ...,
    gpus_per_actor: int | None = ...,
    block_rows: int = ...,
    compile: bool | None = ...,
    quantize: Literal["none", "int8", "fp8"] = ...,
    epochs: int = ...,
    batch_size: int = ...,
    learning_rate: float | None = ...,
    item_learning_rate: float = ...,
    lora_rank: int | None = ...,
    tuned_layers: float = ...,
    negatives: int = ...,
    tau: float = ...,
    kl: float = ...,
    optimizer: Literal["adamw", "sgd"] = ...,
    max_grad_norm: float = ...,
    workers: int | None = ...,
    accumulation: int = ...,
    zero_stage: int = ...,
    offload: Literal["none", "optimizer", "all"] = ...,
    gradient_checkpointing: bool = ...,
    checkpoint_seconds: float = ...,
    seed: int = ...,
    device: Literal["auto", "cpu", "cuda"] = ...,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = ...,
    attention: Literal["auto", "blocks", "flex", "padded"] = ...,
    pack_tokens: int | None = ...,
    max_length: int | None = ...,
    chat_template: bool = ...,
    wait: float = ...,
    recommender: str | None = ...,
    recommender_settings: dict[str, Any] = ...,
    show_text: bool = ...,
    reuse: bool = ...,
    history: _Rows = ...,
) -> Result:
    """Update a stale model, and hand back the update only if it is better.

    Args:
        config: A YAML file of settings, which the keywords override.
        model: A Hugging Face id or folder, a PEFT adapter, or a model that train wrote.
        data: A folder that holds train, val and test rows.
        out: Output folder: new, empty, or written by the same command before.
        items: The catalogue (item_id, title; optional description, vector, active). Default: the model's own.
        dry_run: Only score a sample, and say how much has shifted and how long the update would take. Default:
            False.
        replay: The rows of earlier phases, from which replay_budget chooses.
        recipe: default ends with a finish, a recount and a check; published is Algorithm 1; full takes every row,
            unscored. Default: default.
        criterion: capt, drawn, rho, maxloss, random, less, greats or module:function; auto asks a sample
            (published: capt). Default: auto.
        budget: Rows to keep: a share (0.3 or 30%), a count (5000), or auto, which follows how much of a sample has
            shifted. Default: 0.3.
        recount: End by setting each item's overall odds from the labels of all rows. For recommend, unless
            published. Default: True.
        val_epochs: Passes over the validation rows, for the proxy and for the finish. With recipe full, 0 leaves
            the finish out. Default: 2.
        proxy_settings: Training settings for the proxy alone, such as {learning_rate: 0.001}. Its tuned_layers are
            at most 0.2 by default, unless the recipe is published.
        replay_budget: Rows of earlier phases to train on too: a share of them or a count.
        replay_criterion: How those are ranked. Default: as the new rows.
        weighting: Weight each row that capt keeps by its importance. The other criteria give equal weights.
            Default: True.
        delta: The δ of L_t / (L_p + δ). Default: 0.01.
        wrong_share: Share of the labels that drawn should expect to be wrong. Default: in an update, what val
            suggests; else 0.
        gradient_rows: Validation rows, at most, with whose gradients less and greats compare each row's. Default:
            4096.
        warm_up_share: Share of the rows on which less warms up its adapter. Default: 0.05.
        warm_up_settings: Training settings for that warm-up. Each of its epochs, 4 by default, costs a backward
            pass over every row.
        projection: Dimensions to which less projects a gradient. Default: 8192.
        actors: Scoring actors. Default: as many as the GPUs allow, or on CPUs one per one to four cores.
        gpus_per_actor: GPUs of one machine among which an actor divides its models' layers. Default: the fewest
            that hold them.
        block_rows: Rows handed to an actor at a time. Default: 1024.
        compile: Fuse the layers' elementwise work with torch.compile. Default: when the job is long enough to repay
            it.
        quantize: Run the layers' products in 8 bits, which changes the losses; needs the quantize extra, and fp8 a
            GPU. Default: none.
        epochs: Passes over the training rows. Default: 2.
        batch_size: Rows per optimiser step, over all workers. Default: 32.
        learning_rate: Peak rate for the backbone. Default: 2e-4 * sqrt(4096 / hidden size) with LoRA, a tenth of
            that without.
        item_learning_rate: Peak rate for item residuals; item biases take 100 times this, and a recommender's other
            weights a tenth. Default: 0.003.
        lora_rank: Rank of the adapter; 0 trains all weights. Default: as the model was trained here, else 16.
        tuned_layers: Share of the backbone's layers that are trained, counted from the top; at least one layer.
            Default: 1.0.
        negatives: Negative items per step, at most: the uniform ones never outnumber the catalogue. Default: 16384.
        tau: Share of the negatives drawn from the selected rows' items. Updates by other criteria than capt default
            to 0. Default: 0.2.
        kl: Weight of KL(new model, old model) in the loss. It takes a second copy of the model, and two more
            passes. Default: 0.
        optimizer: The optimiser. Default: adamw.
        max_grad_norm: Gradient clipping; 0 turns it off. Default: 5.0.
        workers: Training workers. Default: one per GPU, or one on CPUs.
        accumulation: Parts into which a worker splits its share of a step, at least; pack_tokens splits it further.
            Default: 1.
        zero_stage: DeepSpeed ZeRO stage, 0 to 3. Default: 2.
        offload: What to keep in host memory: the optimiser's state (ZeRO 1 to 3), or that and the weights (ZeRO 3).
            Default: none.
        gradient_checkpointing: Recompute activations in the backward pass, to save memory. Default: False.
        checkpoint_seconds: Seconds between the checkpoints from which a stopped run resumes; more if they would
            take 5% of the time. Default: 60.
        seed: Seeds the adapter, the row order, the negatives and the criteria that draw rows. Default: 0.
        device: Where models run; auto takes the GPUs if there are any. Default: auto.
        dtype: Precision; auto is bfloat16 if the hardware has it and the model is accurate in it, else float32.
            Default: auto.
        attention: How sequences are run; auto packs them (flex on GPUs, blocks on CPUs) where the architecture
            allows. Default: auto.
        pack_tokens: Tokens per forward pass, which bounds memory. Default: 2,048 on CPUs; on GPUs 16,384, or 8,192
            to train.
        max_length: Tokens kept per row. Default: what the model was trained with here, else 256 (recommend) or
            4,096.
        chat_template: Put text rows through the tokenizer's chat template, if it has one. Default: True.
        wait: Seconds to wait for machines that the cluster lacks or has lost, as an autoscaler brings them.
            Default: 0.
        recommender: pooled, pecrs, reficr, rta or module:Class; for preference stream, recicl, tallrec or binllm.
            Default: as the model was trained, else the first.
        recommender_settings: The recommender's own, such as {reranked: 50}. Default: as the model was trained.
        show_text: Quote rows and name items in the report. Without it the page holds only figures. Default: True.
        reuse: Keep an earlier output whose inputs and settings match, instead of computing it again. Default: True.
        history: Earlier events, for preference rows. Default: events.parquet, if the rows are in a folder that
            prepare wrote.
    """

def sweep(
    config: _Path | None = ...,
    *,
    model: _Path = ...,
    data: _Path = ...,
    out: _Path = ...,
    items: _Path | None = ...,
    history: _Path | None = ...,
    replay: str | None = ...,
    budget: float | str = ...,
    search: dict[str, Any] = ...,
    searcher: Literal["auto", "grid", "random", "optuna"] = ...,
    trials: int | None = ...,
    scheduler: Literal["none", "asha"] = ...,
    metric: str = ...,
    tolerance: float | str = ...,
    concurrency: int | None = ...,
    trackers: list[Literal["mlflow", "wandb"]] = ...,
    recipe: Literal["default", "published", "full"] = ...,
    criterion: str = ...,
    recount: bool = ...,
    val_epochs: int = ...,
    proxy_settings: dict[str, Any] = ...,
    replay_budget: float | str | None = ...,
    replay_criterion: str | None = ...,
    weighting: bool = ...,
    delta: float = ...,
    wrong_share: float | None = ...,
    gradient_rows: int = ...,
    warm_up_share: float = ...,
    warm_up_settings: dict[str, Any] = ...,
    projection: int = ...,
    actors: int | None = ...,
    gpus_per_actor: int | None = ...,
    block_rows: int = ...,
    compile: bool | None = ...,
    quantize: Literal["none", "int8", "fp8"] = ...,
    epochs: int = ...,
    batch_size: int = ...,
    learning_rate: float | None = ...,
    item_learning_rate: float = ...,
    lora_rank: int | None = ...,
    tuned_layers: float = ...,
    negatives: int = ...,
    tau: float = ...,
    kl: float = ...,
    optimizer: Literal["adamw", "sgd"] = ...,
    max_grad_norm: float = ...,
    workers: int | None = ...,
    accumulation: int = ...,
    zero_stage: int = ...,
    offload: Literal["none", "optimizer", "all"] = ...,
    gradient_checkpointing: bool = ...,
    checkpoint_seconds: float = ...,
    seed: int = ...,
    device: Literal["auto", "cpu", "cuda"] = ...,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = ...,
    attention: Literal["auto", "blocks", "flex", "padded"] = ...,
    pack_tokens: int | None = ...,
    max_length: int | None = ...,
    chat_template: bool = ...,
    wait: float = ...,
    recommender: str | None = ...,
    recommender_settings: dict[str, Any] = ...,
    show_text: bool = ...,
    reuse: bool = ...,
) -> Result:
    """Search for the best settings of adapt, scoring only once.

    Args:
        config: A YAML file of settings, which the keywords override.
        model: A Hugging Face id or folder, a PEFT adapter, or a model that train wrote.
        data: A folder that holds train, val and test rows.
        out: Output folder: new, empty, or written by the same command before.
        items: The catalogue (item_id, title; optional description, vector, active). Default: the model's own.
        history: Earlier events, for preference rows. Default: events.parquet, if the rows are in a folder that
            prepare wrote.
        replay: The rows of earlier phases, from which replay_budget chooses.
        budget: Rows to keep: a share (0.3 or 30%) or a count (5000). Default: 0.3.
        search: Settings to vary, each a list or a range: {budget: [0.1, 0.3], delta: {low: 0.01, high: 1, log:
            true}}.
        searcher: How trials are proposed; auto is the grid if there are only lists and trials is not given, else
            optuna. Default: auto.
        trials: Distinct trials of a random or optuna search. Default: 20.
        scheduler: asha stops the worse half of the trials at a quarter and at half of their training. Default:
            none.
        metric: What trials are judged by on the check rows: loss, or one of the task's, such as recall@10 or auc.
            Default: loss.
        tolerance: The smallest budget is sought among trials whose metric is within this share of the best.
            Default: 0.01.
        concurrency: Trials at a time. Default: as many as the GPUs allow, or one per four CPU cores.
        trackers: Where trials are logged besides TensorBoard, separated by commas; each needs the extra of its
            name.
        recipe: default ends with a finish, a recount and a check; published is Algorithm 1; full takes every row,
            unscored. Default: default.
        criterion: capt, drawn, rho, maxloss, random, less, greats or module:function; auto asks a sample
            (published: capt). Default: auto.
        recount: End by setting each item's overall odds from the labels of all rows. For recommend, unless
            published. Default: True.
        val_epochs: Passes over the validation rows, for the proxy and for the finish. With recipe full, 0 leaves
            the finish out. Default: 2.
        proxy_settings: Training settings for the proxy alone, such as {learning_rate: 0.001}. Its tuned_layers are
            at most 0.2 by default, unless the recipe is published.
        replay_budget: Rows of earlier phases to train on too: a share of them or a count.
        replay_criterion: How those are ranked. Default: as the new rows.
        weighting: Weight each row that capt keeps by its importance. The other criteria give equal weights.
            Default: True.
        delta: The δ of L_t / (L_p + δ). Default: 0.01.
        wrong_share: Share of the labels that drawn should expect to be wrong. Default: in an update, what val
            suggests; else 0.
        gradient_rows: Validation rows, at most, with whose gradients less and greats compare each row's. Default:
            4096.
        warm_up_share: Share of the rows on which less warms up its adapter. Default: 0.05.
        warm_up_settings: Training settings for that warm-up. Each of its epochs, 4 by default, costs a backward
            pass over every row.
        projection: Dimensions to which less projects a gradient. Default: 8192.
        actors: Scoring actors. Default: as many as the GPUs allow, or on CPUs one per one to four cores.
        gpus_per_actor: GPUs of one machine among which an actor divides its models' layers. Default: the fewest
            that hold them.
        block_rows: Rows handed to an actor at a time. Default: 1024.
        compile: Fuse the layers' elementwise work with torch.compile. Default: when the job is long enough to repay
            it.
        quantize: Run the layers' products in 8 bits, which changes the losses; needs the quantize extra, and fp8 a
            GPU. Default: none.
        epochs: Passes over the training rows. Default: 2.
        batch_size: Rows per optimiser step, over all workers. Default: 32.
        learning_rate: Peak rate for the backbone. Default: 2e-4 * sqrt(4096 / hidden size) with LoRA, a tenth of
            that without.
        item_learning_rate: Peak rate for item residuals; item biases take 100 times this, and a recommender's other
            weights a tenth. Default: 0.003.
        lora_rank: Rank of the adapter; 0 trains all weights. Default: as the model was trained here, else 16.
        tuned_layers: Share of the backbone's layers that are trained, counted from the top; at least one layer.
            Default: 1.0.
        negatives: Negative items per step, at most: the uniform ones never outnumber the catalogue. Default: 16384.
        tau: Share of the negatives drawn from the selected rows' items. Updates by other criteria than capt default
            to 0. Default: 0.2.
        kl: Weight of KL(new model, old model) in the loss. It takes a second copy of the model, and two more
            passes. Default: 0.
        optimizer: The optimiser. Default: adamw.
        max_grad_norm: Gradient clipping; 0 turns it off. Default: 5.0.
        workers: Training workers. Default: one per GPU, or one on CPUs.
        accumulation: Parts into which a worker splits its share of a step, at least; pack_tokens splits it further.
            Default: 1.
        zero_stage: DeepSpeed ZeRO stage, 0 to 3. Default: 2.
        offload: What to keep in host memory: the optimiser's state (ZeRO 1 to 3), or that and the weights (ZeRO 3).
            Default: none.
        gradient_checkpointing: Recompute activations in the backward pass, to save memory. Default: False.
        checkpoint_seconds: Seconds between the checkpoints from which a stopped run resumes; more if they would
            take 5% of the time. Default: 60.
        seed: Seeds the adapter, the row order, the negatives and the criteria that draw rows. Default: 0.
        device: Where models run; auto takes the GPUs if there are any. Default: auto.
        dtype: Precision; auto is bfloat16 if the hardware has it and the model is accurate in it, else float32.
            Default: auto.
        attention: How sequences are run; auto packs them (flex on GPUs, blocks on CPUs) where the architecture
            allows. Default: auto.
        pack_tokens: Tokens per forward pass, which bounds memory. Default: 2,048 on CPUs; on GPUs 16,384, or 8,192
            to train.
        max_length: Tokens kept per row. Default: what the model was trained with here, else 256 (recommend) or
            4,096.
        chat_template: Put text rows through the tokenizer's chat template, if it has one. Default: True.
        wait: Seconds to wait for machines that the cluster lacks or has lost, as an autoscaler brings them.
            Default: 0.
        recommender: pooled, pecrs, reficr, rta or module:Class; for preference stream, recicl, tallrec or binllm.
            Default: as the model was trained, else the first.
        recommender_settings: The recommender's own, such as {reranked: 50}. Default: as the model was trained.
        show_text: Quote rows and name items in the report. Without it the page holds only figures. Default: True.
        reuse: Keep an earlier output whose inputs and settings match, instead of computing it again. Default: True.
    """

def study(
    config: _Path | None = ...,
    *,
    model: _Path = ...,
    data: _Path = ...,
    out: _Path = ...,
    items: _Rows = ...,
    methods: Iterable[str] | Mapping[str, Mapping[str, Any] | None] = ...,
    budgets: Iterable[float | str] | None = ...,
    seeds: Iterable[int] | None = ...,
    phases: list[int] | None = ...,
    pilot: int = ...,
    metric: str | None = ...,
    models: Iterable[str] | Mapping[str, Mapping[str, Any] | None] | None = ...,
    trained_phases: int | None = ...,
    test_rows: int | None = ...,
    retrain: bool = ...,
    recipe: Literal["default", "published", "full"] = ...,
    criterion: str = ...,
    budget: float | str = ...,
    recount: bool = ...,
    val_epochs: int = ...,
    proxy_settings: dict[str, Any] = ...,
    replay_budget: float | str | None = ...,
    replay_criterion: str | None = ...,
    weighting: bool = ...,
    delta: float = ...,
    wrong_share: float | None = ...,
    gradient_rows: int = ...,
    warm_up_share: float = ...,
    warm_up_settings: dict[str, Any] = ...,
    projection: int = ...,
    actors: int | None = ...,
    gpus_per_actor: int | None = ...,
    block_rows: int = ...,
    compile: bool | None = ...,
    quantize: Literal["none", "int8", "fp8"] = ...,
    epochs: int = ...,
    batch_size: int = ...,
    learning_rate: float | None = ...,
    item_learning_rate: float = ...,
    lora_rank: int | None = ...,
    tuned_layers: float = ...,
    negatives: int = ...,
    tau: float = ...,
    kl: float = ...,
    optimizer: Literal["adamw", "sgd"] = ...,
    max_grad_norm: float = ...,
    workers: int | None = ...,
    accumulation: int = ...,
    zero_stage: int = ...,
    offload: Literal["none", "optimizer", "all"] = ...,
    gradient_checkpointing: bool = ...,
    checkpoint_seconds: float = ...,
    seed: int = ...,
    device: Literal["auto", "cpu", "cuda"] = ...,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = ...,
    attention: Literal["auto", "blocks", "flex", "padded"] = ...,
    pack_tokens: int | None = ...,
    max_length: int | None = ...,
    chat_template: bool = ...,
    wait: float = ...,
    recommender: str | None = ...,
    recommender_settings: dict[str, Any] = ...,
    concurrency: int | None = ...,
    trackers: list[Literal["mlflow", "wandb"]] = ...,
    reuse: bool = ...,
    history: _Rows = ...,
) -> Result:
    """Compare methods over budgets, seeds and phases, and write the tables and figures.

    Args:
        config: A YAML file of settings, which the keywords override.
        model: What the first phase starts from: a stale model, or a language model that has not been tuned.
        data: What prepare wrote, with a folder for each phase; or one folder that holds train, val and test rows.
        out: Output folder: new, empty, or written by the same command before.
        items: The catalogue (item_id, title; optional description, vector, active). Default: the model's own.
        methods: Criteria, auto and full; or names of your own with their settings, as in {mine: {criterion: capt,
            tau: 0}}. Default: {'full': {}, 'random': {}, 'capt': {}}.
        budgets: The budgets at which each method runs, separated by commas. Default: budget.
        seeds: Separated by commas. Default: three, from seed on.
        phases: Their numbers; each starts from the model that the one before made. Default: all but phase 0.
        pilot: Familiar rows, and as many planted outliers, to trace through each criterion's ranking of the first
            phase. Default: 0.
        metric: What the tables and figures show. Default: recall@10; for preference auc, and for text the loss.
        models: In place of methods, for preference: recommenders and baselines to train once and follow with no
            update.
        trained_phases: The first so many phases, on all of whose rows those models train. Default: half.
        test_rows: Rows of each later phase on which they are judged, as whole users. Default: all.
        retrain: Also train each of them on all phases but the last, which PDM needs. Default: True.
        recipe: default ends with a finish, a recount and a check; published is Algorithm 1; full takes every row,
            unscored. Default: default.
        criterion: capt, drawn, rho, maxloss, random, less, greats or module:function; auto asks a sample
            (published: capt). Default: auto.
        budget: Rows to keep: a share (0.3 or 30%), a count (5000), or auto, which follows how much of a sample has
            shifted. Default: 0.3.
        recount: End by setting each item's overall odds from the labels of all rows. For recommend, unless
            published. Default: True.
        val_epochs: Passes over the validation rows, for the proxy and for the finish. With recipe full, 0 leaves
            the finish out. Default: 2.
        proxy_settings: Training settings for the proxy alone, such as {learning_rate: 0.001}. Its tuned_layers are
            at most 0.2 by default, unless the recipe is published.
        replay_budget: Rows of earlier phases to train on too: a share of them or a count.
        replay_criterion: How those are ranked. Default: as the new rows.
        weighting: Weight each row that capt keeps by its importance. The other criteria give equal weights.
            Default: True.
        delta: The δ of L_t / (L_p + δ). Default: 0.01.
        wrong_share: Share of the labels that drawn should expect to be wrong. Default: in an update, what val
            suggests; else 0.
        gradient_rows: Validation rows, at most, with whose gradients less and greats compare each row's. Default:
            4096.
        warm_up_share: Share of the rows on which less warms up its adapter. Default: 0.05.
        warm_up_settings: Training settings for that warm-up. Each of its epochs, 4 by default, costs a backward
            pass over every row.
        projection: Dimensions to which less projects a gradient. Default: 8192.
        actors: Scoring actors. Default: as many as the GPUs allow, or on CPUs one per one to four cores.
        gpus_per_actor: GPUs of one machine among which an actor divides its models' layers. Default: the fewest
            that hold them.
        block_rows: Rows handed to an actor at a time. Default: 1024.
        compile: Fuse the layers' elementwise work with torch.compile. Default: when the job is long enough to repay
            it.
        quantize: Run the layers' products in 8 bits, which changes the losses; needs the quantize extra, and fp8 a
            GPU. Default: none.
        epochs: Passes over the training rows. Default: 2.
        batch_size: Rows per optimiser step, over all workers. Default: 32.
        learning_rate: Peak rate for the backbone. Default: 2e-4 * sqrt(4096 / hidden size) with LoRA, a tenth of
            that without.
        item_learning_rate: Peak rate for item residuals; item biases take 100 times this, and a recommender's other
            weights a tenth. Default: 0.003.
        lora_rank: Rank of the adapter; 0 trains all weights. Default: as the model was trained here, else 16.
        tuned_layers: Share of the backbone's layers that are trained, counted from the top; at least one layer.
            Default: 1.0.
        negatives: Negative items per step, at most: the uniform ones never outnumber the catalogue. Default: 16384.
        tau: Share of the negatives drawn from the selected rows' items. Updates by other criteria than capt default
            to 0. Default: 0.2.
        kl: Weight of KL(new model, old model) in the loss. It takes a second copy of the model, and two more
            passes. Default: 0.
        optimizer: The optimiser. Default: adamw.
        max_grad_norm: Gradient clipping; 0 turns it off. Default: 5.0.
        workers: Training workers. Default: one per GPU, or one on CPUs.
        accumulation: Parts into which a worker splits its share of a step, at least; pack_tokens splits it further.
            Default: 1.
        zero_stage: DeepSpeed ZeRO stage, 0 to 3. Default: 2.
        offload: What to keep in host memory: the optimiser's state (ZeRO 1 to 3), or that and the weights (ZeRO 3).
            Default: none.
        gradient_checkpointing: Recompute activations in the backward pass, to save memory. Default: False.
        checkpoint_seconds: Seconds between the checkpoints from which a stopped run resumes; more if they would
            take 5% of the time. Default: 60.
        seed: Seeds the adapter, the row order, the negatives and the criteria that draw rows. Default: 0.
        device: Where models run; auto takes the GPUs if there are any. Default: auto.
        dtype: Precision; auto is bfloat16 if the hardware has it and the model is accurate in it, else float32.
            Default: auto.
        attention: How sequences are run; auto packs them (flex on GPUs, blocks on CPUs) where the architecture
            allows. Default: auto.
        pack_tokens: Tokens per forward pass, which bounds memory. Default: 2,048 on CPUs; on GPUs 16,384, or 8,192
            to train.
        max_length: Tokens kept per row. Default: what the model was trained with here, else 256 (recommend) or
            4,096.
        chat_template: Put text rows through the tokenizer's chat template, if it has one. Default: True.
        wait: Seconds to wait for machines that the cluster lacks or has lost, as an autoscaler brings them.
            Default: 0.
        recommender: pooled, pecrs, reficr, rta or module:Class; for preference stream, recicl, tallrec or binllm.
            Default: as the model was trained, else the first.
        recommender_settings: The recommender's own, such as {reranked: 50}. Default: as the model was trained.
        concurrency: Trials at a time. Default: as many as the GPUs allow, or one per four CPU cores.
        trackers: Where trials are logged besides TensorBoard, separated by commas; each needs the extra of its
            name.
        reuse: Keep an earlier output whose inputs and settings match, instead of computing it again. Default: True.
        history: Earlier events, for preference rows. Default: events.parquet, if the rows are in a folder that
            prepare wrote.
    """

def report(run: _Path, *, out: _Path | None = ..., against: _Path | None = ..., show_text: bool | None = ...) -> Result:
    """Write a run's report, one HTML file that opens offline.

    Args:
        run: What adapt, sweep or study wrote.
        out: The file to write. Default: report.html in the run's folder.
        against: A run on the same rows with recipe: full, whose measured cost then replaces the estimate.
        show_text: Quote rows and name items. Default: as the run was told.
    """

def export(
    source: _Path,
    out: _Path,
    *,
    overwrite: bool = ...,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = ...,
    reuse: bool = ...,
    items: _Rows = ...,
    recommender: str | None = ...,
    recommender_settings: dict[str, Any] = ...,
) -> Result:
    """Write a merged model with its item vectors and a model card, or the kept rows as one file for TRL.

    Args:
        source: A model, what select wrote, or a run of adapt or sweep, which has both.
        out: A folder for the model, or a file for the rows: .parquet, .jsonl or .csv.
        overwrite: Replace the file of rows if it exists. Default: False.
        dtype: Precision of the merged weights; auto is that of the base model. Default: auto.
        reuse: Keep an earlier output whose inputs and settings match, instead of computing it again. Default: True.
        items: The catalogue (item_id, title; optional description, vector, active). Default: the model's own.
        recommender: pooled, pecrs, reficr, rta or module:Class; for preference stream, recicl, tallrec or binllm.
            Default: as the model was trained, else the first.
        recommender_settings: The recommender's own, such as {reranked: 50}. Default: as the model was trained.
    """
