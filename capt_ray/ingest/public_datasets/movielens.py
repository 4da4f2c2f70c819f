"""MovieLens (Harper and Konstan, 2015), in its CSV releases: films rated from 0.5 to 5."""

import re
from collections.abc import Mapping

from capt_ray.config.options import PreparationOptions
from capt_ray.data.rows import open_rows
from capt_ray.errors import InputError
from capt_ray.ingest.interactions import InteractionLog, build_rating_log, read_text_tuples
from capt_ray.storage.location import Location

FILE_PATTERNS = ("movies.csv", "ratings.csv")
FILM_COLUMNS = ("movieId", "title", "genres")
RATING_COLUMNS = ("userId", "movieId", "rating", "timestamp")
TRAILING_ARTICLE_PATTERN = re.compile(r"^([^(]+), (The|An?)(?= \(|$)")


def convert_dataset(files: Mapping[str, Location], options: PreparationOptions) -> InteractionLog:
    films_file, ratings_file = (files[pattern] for pattern in FILE_PATTERNS)
    films = [
        (film_id, TRAILING_ARTICLE_PATTERN.sub(r"\2 \1", title), genres.replace("(no genres listed)", ""))
        for film_id, title, genres in read_text_tuples(open_rows(films_file, "path", FILM_COLUMNS), *FILM_COLUMNS)
    ]
    ratings = read_text_tuples(open_rows(ratings_file, "path", RATING_COLUMNS), *RATING_COLUMNS)
    for row_number, (*_, timestamp) in enumerate(ratings, 1):
        if not re.fullmatch(r"\d{1,11}", timestamp):
            raise InputError(f"{ratings_file}, row {row_number:,}: timestamp must be Unix time in seconds")
    return build_rating_log(films, ratings, FILE_PATTERNS[0], options, default_like_threshold=4)
