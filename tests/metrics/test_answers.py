import pytest

from burnish.metrics.answers import answer_scores


@pytest.mark.parametrize(
    ("answer", "references", "exact", "f1"),
    [
        ("The  Red Barn.", ["a red barn"], 1, 1),
        ("red red barn", ["cow", "red barn door is"], 0, 4 / 7),
        ("theatre", ["atre"], 0, 0),
        ("", [], 1, 1),
        ("barn", [""], 0, 0),
        ("", ["the", "barn"], 0, 0),
    ],
)
def test_an_answer_is_normalised_and_meets_its_best_reference(answer, references, exact, f1):
    assert answer_scores([answer], [references]) == pytest.approx({"exact_match": exact, "f1": f1})


def test_questions_weigh_alike():
    assert answer_scores(["x", "y z w"], [["x"], ["y"]]) == {"exact_match": 0.5, "f1": 0.75}
