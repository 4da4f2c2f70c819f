"""Amazon Reviews 2018 (Ni et al.) and 2023 (Hou et al.): one category's products, rated from 1 to 5."""

import html
from collections.abc import Mapping

from capt_ray.config.options import PreparationOptions
from capt_ray.data.rows import open_rows
from capt_ray.errors import InputError
from capt_ray.ingest.interactions import InteractionLog, build_rating_log, read_text_tuples
from capt_ray.storage.location import Location

FILE_PATTERNS = ("meta_*.json*", "*.json*")
COLUMNS_2018 = ("reviewerID", "asin", "overall", "unixReviewTime")
COLUMNS_2023 = ("user_id", "parent_asin", "rating", "timestamp")


def convert_dataset(files: Mapping[str, Location], options: PreparationOptions) -> InteractionLog:
    products_file, reviews_file = (files[pattern] for pattern in FILE_PATTERNS)
    products = open_rows(products_file, "path")
    reviews = open_rows(reviews_file, "path")
    is_2018_release = COLUMNS_2018[0] in reviews.columns
    columns = COLUMNS_2018 if is_2018_release else COLUMNS_2023
    ticks_per_second = 1 if is_2018_release else 1000
    _, item_column, _, time_column = columns
    items = [
        (item_id, " ".join(html.unescape(title).split()), "")
        for item_id, title in read_text_tuples(products, item_column, "title")
        if title
    ]
    ratings = []
    for row_number, (user_id, item_id, rating, timestamp) in enumerate(read_text_tuples(reviews, *columns), 1):
        if not timestamp.isdecimal():
            raise InputError(f"{reviews.name}, row {row_number:,}: {time_column} must be a non-negative integer")
        ratings.append((user_id, item_id, rating, str(int(timestamp) // ticks_per_second)))
    return build_rating_log(items, ratings, f"{products_file.name} with a title", options, default_like_threshold=5)
