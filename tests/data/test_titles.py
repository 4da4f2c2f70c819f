import unicodedata
from collections import Counter

import pyarrow as pa
import pytest

from capt_ray.config.options import PreparationOptions
from capt_ray.data.titles import TitleFinder, normalize_title
from capt_ray.ingest.interactions import Turn, build_conversation_rows
from capt_ray.ingest.table import remove_leaked_labels

NORMALIZATION_FORMS = ["NFC", "NFD", "NFKC", "NFKD"]


@pytest.mark.parametrize(
    ("title", "matching_text", "other_text"),
    [
        ("Amélie (2001)", "I saw Amelie.", "Amélies"),
        ("Blue Lagoon", "_blue lagoon_", "blue lagoons"),
        ("Titanic", "我喜欢Titanic这部电影", "我喜欢Titanics"),
        ("霸王别姬\uff081993\uff09", "我看过霸王别姬了", "我看过霸王了"),
        ("家", "我看过《家》", "大家好"),
        ("ゴジラ", "昨日ｺﾞｼﾞﾗを見た", "昨日コシラを見た"),
        ("기생충", "어제 기생충을 봤어요", "어제 기생추를 봤어요"),
        ("พี่มาก", "ฉันชอบพี่มากที่สุด", "ฉันชอบพีมากที่สุด"),
        ("दिल से", "मुझे दिल से पसंद है", "मुझे दाल सी पसंद है"),
        ("الرسالة", "أعجبت بالرِّسَالة", "أعجبت بالرسائل"),
        ("הסנדק", "ראיתי והסנדק", "ראיתי הסנדקית"),
        ("Οδύσσεια", "είδα ΟΔΥΣΣΕΙΑ", "είδα Οδυσσέα"),
        ("Оно", "Смотрел «Оно»", "Оно работает"),
        ("Kış Uykusu", "KIŞ UYKUSU izledim", "Kuş Uykusu"),  # noqa: RUF001
        ("Tetris™", "Play Tet\u00adris now", "Play Tet ris now"),
    ],
)
def test_a_title_is_found_in_any_script_and_form(title, matching_text, other_text):
    for title_form in ("NFC", "NFD"):
        finder = TitleFinder(["Unrelated", unicodedata.normalize(title_form, title)])
        for form in NORMALIZATION_FORMS:
            assert finder(unicodedata.normalize(form, matching_text)) == [1], form
            assert finder(unicodedata.normalize(form, other_text)) == [], form


def test_a_title_inside_a_longer_one_matches_only_if_nested_titles_are_included():
    titles = ["Toy Story", "Toy Story 2", "Story 2"]
    assert TitleFinder(titles)("Toy Story 2") == [1]
    assert TitleFinder(titles, include_nested=True)("Toy Story 2") == [0, 1, 2]


@pytest.mark.parametrize(
    ("title", "same_title", "other_title"),
    [
        ("Amélie", " AME\u0301LIE\u200e", "Amelie"),
        ("Die Straße", "DIE\u00a0 STRASSE", "Die Strase"),
        ("ゴジラ 2", "ｺﾞｼﾞﾗ\u3000\uff12", "コシラ 2"),
        ("기생충", unicodedata.normalize("NFD", "기생충"), "기생추"),
        ("İklimler", "iklimler", "Eklimler"),
    ],
)
def test_titles_are_equal_regardless_of_case_spacing_and_form(title, same_title, other_title):
    assert normalize_title(title) == normalize_title(same_title) != normalize_title(other_title)


@pytest.mark.parametrize(
    ("title", "text", "row_count"),
    [
        ("Alien (1979)", "have you got alien? or amelie", 0),
        ("Amélie", "have you got alien? or amelie", 0),
        ("Брат", "посмотри брат", 0),
        ("Alien (1979)", "anything with aliens?", 1),
        ("Up", "cheer me up", 1),
        ("User", "any film", 1),
    ],
)
def test_a_label_of_four_letters_or_more_is_found_in_lower_case(title, text, row_count):
    titles = {"1": title}
    turns = [Turn("user", text), Turn("assistant", "Sure", ["1"])]
    assert (
        len(list(build_conversation_rows({"conversation_id": "c"}, turns, titles, PreparationOptions(), Counter())))
        == row_count
    )
    examples = pa.table({"context": [f"User: {text}"], "item_id": ["1"]})
    assert len(remove_leaked_labels(examples, titles, Counter())) == row_count
    assert TitleFinder([title])(text) == []
