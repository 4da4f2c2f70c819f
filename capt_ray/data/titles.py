"""Normalizes titles and finds them in text, in any script and Unicode normalization form."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import chain

YEAR = re.compile(r"\s*\(\d{4}\)$")
TRAILING_ARTICLE = re.compile(r"^(.*), (The|An?)\b")
# A shorter one-word title is matched case-sensitively, so that "up" does not match the title "Up".
MIN_CASELESS_LENGTH = 7
# The limit for a search for one row's label, which has fewer false positives than a search for every title.
MIN_CASELESS_LABEL_LENGTH = 4
# Not titles: a speaker's label, and a short word that is capitalised because it opens a sentence.
SPEAKER_LABEL = re.compile(r"^(?:User|Assistant|System)(?=: )", re.MULTILINE)
SENTENCE_OPENER = re.compile(r"(?:^|(?<=[.!?:] ))[^\W\d_]{1,3}(?=[ ',!]+(\w))", re.MULTILINE)
# Soft hyphens, zero-width and bidirectional controls, and variation selectors.
INVISIBLE = re.compile("[\u00ad\u061c\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff\U000e0100-\U000e01ef]")
# Marks that writers often omit: accents, Hebrew points, Arabic vowel signs and the tatweel.
OPTIONAL_MARKS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\u0640\u064b-\u065f\u0670]")
TRADEMARK_SIGNS = re.compile("[\u2120\u2122]")  # their compatibility forms are letters, which would join the word
# Scripts with no space after a word, whose characters are matched one by one.
UNSPACED_RANGES = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Myanmar, Khmer
    "\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han, kana
    "\uac00-\ud7af"  # Hangul, whose particles attach to the word
)
# Hebrew and Arabic attach conjunctions and prepositions to the next word.
PROCLITICS = re.compile(
    "\u05d5?\u05e9?[\u05d1\u05db\u05dc\u05de]?\u05d4?|[\u0648\u0641]?[\u0628\u0644\u0643]?",
)
ASCII_WORD = re.compile("[A-Za-z0-9]+")


@lru_cache(2**16)
def normalize_title(title: str) -> str:
    """Return a key that is equal for titles that differ only in letter case, spacing or Unicode form."""
    folded = unicodedata.normalize("NFKD", INVISIBLE.sub("", title)).casefold()
    return " ".join(unicodedata.normalize("NFKC", _merge_turkish_i(folded)).split())


class TitleFinder:
    """Finds titles as whole words, with or without their year, and returns their indices.

    Of titles that overlap in the text, only the leftmost longest matches, unless `include_nested` is set.
    """

    def __init__(
        self, titles: Sequence[str], include_nested: bool = False, min_caseless_length: int = MIN_CASELESS_LENGTH
    ):
        self._min_caseless_length = min_caseless_length
        self._include_nested = include_nested
        self._indices_by_key: dict[str, list[int]] = defaultdict(list)
        self._prefixes: set[str] = set()
        for title_index, title in enumerate(map(_strip_marks, titles)):
            spellings = [title, TRAILING_ARTICLE.sub(r"\2 \1", title)]
            variants = [variant for spelling in spellings for variant in (spelling, YEAR.sub("", spelling))]
            for words in {tuple(_split_words(variant)) for variant in variants}:
                if words and not "".join(words).isdecimal():  # digits alone are more often an id or a number
                    self._indices_by_key[self._build_key(words)].append(title_index)
                    self._prefixes.update(_fold_words(words[:word_count]) for word_count in range(1, len(words) + 1))
        self._first_words = {prefix for prefix in self._prefixes if " " not in prefix}

    def __call__(self, text: str) -> list[int]:
        text = _strip_marks(text)
        # Fast path: most texts do not contain the first word of any title.
        if text.isascii() and self._first_words.isdisjoint(ASCII_WORD.findall(text.lower())):
            return []
        text = SENTENCE_OPENER.sub(_lower_sentence_opener, SPEAKER_LABEL.sub("", text))
        words = _split_words(text)
        title_indices = []
        start = 0
        is_fragment = cache(partial(_is_word_fragment, text=text))
        while start < len(words):
            matches = sorted((end, key) for end, key in self._match_titles(words, start) if not is_fragment(key))
            for _, key in matches if self._include_nested else matches[-1:]:
                title_indices += self._indices_by_key[key]
            start = matches[-1][0] if matches and not self._include_nested else start + 1
        return title_indices

    def _match_titles(self, words: list[str], start: int) -> Iterator[tuple[int, str]]:
        """Yield the end index and the key of each title that begins at `words[start]`."""
        for first_word in _strip_proclitics(words[start]):
            candidate = [first_word]
            end = start + 1
            while _fold_words(candidate) in self._prefixes:
                if (key := self._build_key(candidate)) in self._indices_by_key:
                    yield end, key
                if end == len(words):
                    break
                candidate.append(words[end])
                end += 1

    def _build_key(self, words: Sequence[str]) -> str:
        folded = _fold_words(words)
        return words[0] if len(words) == 1 and len(folded) < self._min_caseless_length else folded


def create_label_finder(titles: Sequence[str]) -> TitleFinder:
    """Return the finder that detects labels with these `titles` in a context."""
    return TitleFinder(titles, include_nested=True, min_caseless_length=MIN_CASELESS_LABEL_LENGTH)


def _strip_marks(text: str) -> str:
    if text.isascii():
        return text
    decomposed = unicodedata.normalize("NFKD", TRADEMARK_SIGNS.sub(" ", INVISIBLE.sub("", text)))
    return unicodedata.normalize("NFC", OPTIONAL_MARKS.sub("", decomposed))


@cache
def _compile_word_pattern() -> re.Pattern[str]:
    """Compile a word pattern that includes combining marks, which are the vowels of Indic scripts and of Thai."""
    # `\w` does not match combining marks.
    characters = map(chr, chain(range(0x300, 0x3100), range(0xA600, 0xAC00), range(0x10000, 0x20000)))
    marks = "".join(character for character in characters if unicodedata.category(character).startswith("M"))
    return re.compile(rf"(?:[^\W_{UNSPACED_RANGES}]+[{marks}]*)+|[^\W_][{marks}]*")


def _split_words(text: str) -> list[str]:
    return (ASCII_WORD if text.isascii() else _compile_word_pattern()).findall(text)


def _strip_proclitics(word: str) -> list[str]:
    """Return `word`, and each stem of at least three letters that is left without its proclitics."""
    if word.isascii():
        return [word]
    lengths = range(1, min(4, len(word) - 3) + 1)
    return [word, *(word[length:] for length in lengths if PROCLITICS.fullmatch(word[:length]))]


def _is_word_fragment(key: str, text: str) -> bool:
    """Return whether `key` is one character of an unspaced script that occurs in `text` only next to a letter."""
    if len(key) > 1 or not re.match(f"[{UNSPACED_RANGES}]", key):
        return False
    return not re.search(rf"(?<![^\W\d_]){key}(?![^\W\d_])", text)


def _lower_sentence_opener(match: re.Match[str]) -> str:
    return match[0].lower() if match[0].istitle() and match[1].islower() else match[0]


def _merge_turkish_i(folded: str) -> str:
    """Map the Turkish dotless i and dotted capital I to i, since case folding pairs only I with i."""
    return folded.replace("\u0131", "i").replace("i\u0307", "i")


def _fold_words(words: Sequence[str]) -> str:
    return _merge_turkish_i(" ".join(words).casefold())
