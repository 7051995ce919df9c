import pytest

from burnish.metrics.entities import entities, entity_scores


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-X O B-Y", {("X", 0, 1), ("Y", 3, 3)}),
        ("B-X B-X I-Y", {("X", 0, 0), ("X", 1, 1), ("Y", 2, 2)}),
        ("O I-X I-X", {("X", 1, 2)}),
        ("B-X E-X I-X S-X E-X", {("X", 0, 1), ("X", 2, 2), ("X", 3, 3), ("X", 4, 4)}),
        ("B-a-b L-a-b U-a-b", {("a-b", 0, 1), ("a-b", 2, 2)}),
        ("NOUN NOUN IN", {("NOUN", 0, 0), ("NOUN", 1, 1), ("IN", 2, 2)}),
    ],
)
def test_where_entities_start_and_end(tags, expected):
    assert entities(tags.split()) == expected


def test_an_entity_counts_only_if_it_is_whole_and_never_spans_sentences():
    scores = entity_scores([["B-X", "O", "B-Y"], ["I-Y", "B-X"]], [["B-X", "I-X", "B-Y"], ["B-Y", "O"]])
    assert scores == pytest.approx({"precision": 2 / 4, "recall": 2 / 3, "f1": 4 / 7, "accuracy": 2 / 5})


def test_parts_of_speech_are_scored_by_word_and_bare_prefixes_by_entity():
    assert entity_scores([["B", "I", "N", "N"]], [["B", "I", "N", "V"]])["f1"] == 3 / 4
    assert entity_scores([["B", "I", "B", "O"]], [["B", "I", "B", "I"]])["f1"] == 1 / 2


def test_no_entities_score_zero():
    assert entity_scores([["O"]], [["O"]]) == {"f1": 0, "precision": 0, "recall": 0, "accuracy": 1}
