"""Synthetic data for `demo`: conversations about fictional films, with a preference shift between two phases.

In phase 1, half of the genres get new favourite films and a new request phrase. The `planted` column stores each row's
true class: familiar (an unchanged genre), valuable (a shifted genre) or outlier (a uniformly sampled film).
"""

import random
from itertools import product

import pyarrow as pa

from capt_ray.data.chats import create_message
from capt_ray.ingest.interactions import InteractionLog

# (genre, nouns for its titles, slang that requests it in phase 1 or None if the genre does not shift)
GENRES = [
    ("horror", "Cellar Scream Grave Curse Shadow", "a blanket-fort night"),
    ("comedy", "Prank Roommate Mix-up Reunion Circus", None),
    ("science fiction", "Orbit Android Nebula Signal Colony", "a big-brain ride"),
    ("romance", "Kiss Letter Promise Waltz Wedding", None),
    ("western", "Sheriff Canyon Outlaw Saloon Frontier", "a dust-core watch"),
    ("crime", "Heist Alibi Witness Ransom Detective", None),
    ("fantasy", "Dragon Wizard Crown Spell Kingdom", "a side-quest evening"),
    ("war", "Trench Convoy Siege Battalion Armistice", None),
]
ADJECTIVES = ("Last", "Silent", "Golden", "Broken", "Hidden", "Endless")
GREETINGS = ("Hi!", "Hello there.", "Hey, I need a film.", "Good evening.", "Hi, can you help me pick a movie?")
QUESTIONS = ("What are you in the mood for?", "Sure, what do you like?", "Happy to help. Any preferences?")
REQUESTS = ("I'd like {}.", "Find me {}, please.", "Tonight calls for {}.", "We were thinking of {}.")
OCCASIONS = ("", " It's for the weekend.", " My sister is visiting.", " Nothing too long.", " It has been a long day.")
FOLLOW_UPS = ("Seen it. Anything else?", "Good one. Another?", "What else is like that?")
FAVOURITES_PER_GENRE = 4
ROWS_PER_CONVERSATION = 2
OUTLIER_FRACTION = 0.1
SLANG_PROBABILITY = 0.5
VALUABLE_FRACTION = 0.3


def generate_log(conversations_per_phase: int = 1000, seed: int = 0) -> InteractionLog:
    rng = random.Random(seed)
    films: list[dict[str, str]] = []
    # Keyed by (genre, is_shifted).
    favourites: dict[tuple[str, bool], list[dict[str, str]]] = {}
    for genre, nouns, _ in GENRES:
        genre_films = [
            {
                "item_id": f"{len(films) + index:04}",
                "title": f"The {adjective} {noun}",
                "description": f"A {genre} film.",
            }
            for index, (adjective, noun) in enumerate(product(ADJECTIVES, nouns.split()))
        ]
        films += genre_films
        sampled_films = rng.sample(genre_films, 2 * FAVOURITES_PER_GENRE)
        favourites[genre, False] = sampled_films[:FAVOURITES_PER_GENRE]
        favourites[genre, True] = sampled_films[FAVOURITES_PER_GENRE:]

    rows = []
    for time in range(2 * conversations_per_phase):
        is_phase_1 = time >= conversations_per_phase
        is_shifted = is_phase_1 and rng.random() < VALUABLE_FRACTION
        # In phase 1, shifted conversations use only the genres that have slang, and the others only the rest.
        eligible_genres = [(genre, slang) for genre, _, slang in GENRES if not is_phase_1 or bool(slang) == is_shifted]
        genre, slang = rng.choice(eligible_genres)
        genre_phrase = slang if is_shifted and rng.random() < SLANG_PROBABILITY else f"a {genre} film"
        messages = [
            create_message("user", rng.choice(GREETINGS)),
            create_message("assistant", rng.choice(QUESTIONS)),
            create_message("user", rng.choice(REQUESTS).format(genre_phrase) + rng.choice(OCCASIONS)),
        ]
        for turn_index, film in enumerate(rng.sample(favourites[genre, is_shifted], ROWS_PER_CONVERSATION)):
            row_class = "valuable" if is_shifted else "familiar"
            if is_phase_1 and rng.random() < OUTLIER_FRACTION:
                row_class = "outlier"
                film = rng.choice(films)
            rows.append(
                {
                    "id": f"{time}-{turn_index}",
                    "conversation_id": str(time),
                    "time": time,
                    "messages": messages,
                    "item_id": film["item_id"],
                    "planted": row_class,
                }
            )
            messages = [
                *messages,
                create_message("assistant", f"Try {film['title']}."),
                create_message("user", rng.choice(FOLLOW_UPS)),
            ]
    return InteractionLog(pa.Table.from_pylist(rows), pa.Table.from_pylist(films))
