"""MovieTweetings (Dooms et al., 2013): films rated from 0 to 10."""

import re
from collections.abc import Iterator, Mapping

from capt_ray.config.options import PreparationOptions
from capt_ray.data.files import iterate_lines, open_text
from capt_ray.errors import InputError
from capt_ray.ingest.interactions import InteractionLog, build_rating_log
from capt_ray.storage.location import Location

FILE_PATTERNS = ("movies.dat", "ratings.dat")


def convert_dataset(files: Mapping[str, Location], options: PreparationOptions) -> InteractionLog:
    films_file, ratings_file = (files[pattern] for pattern in FILE_PATTERNS)
    films = _parse_lines(films_file, r"(\d+)::(.+)::(.*)", "imdb_id::title::genres")
    ratings = _parse_lines(ratings_file, r"(\d+)::(\d+)::(\d+)::(\d{1,11})", "user::imdb_id::rating::seconds")
    return build_rating_log(films, list(ratings), FILE_PATTERNS[0], options, default_like_threshold=8)


def _parse_lines(file: Location, pattern: str, expected_format: str) -> Iterator[tuple[str, ...]]:
    """Yield the groups of `pattern` for each non-blank line of `file`. Errors describe it as `expected_format`."""
    with open_text(file) as stream:
        for line_number, line in enumerate(iterate_lines(stream, file), 1):
            if match := re.fullmatch(pattern, line.strip()):
                yield match.groups()
            elif line.strip():
                raise InputError(f"{file}, line {line_number}: expected {expected_format}")
