from itertools import product

from burnish.data.tokenizer import load_tokenizer
from burnish.data.windows import Breaks, windows
from burnish.hub import open_checkpoint


def test_windows_on_paper():
    found = [(seen.start, seen.stop, own.start, own.stop) for seen, own in windows(32, 16, 8)]
    assert found == [(0, 16, 0, 12), (8, 24, 12, 20), (16, 32, 20, 32)]


def test_each_token_is_owned_once_by_a_window_that_sees_it():
    for count, room in product(range(20), range(1, 8)):
        for overlap in range(room):
            tokens, found = list(range(count)), windows(count, room, overlap)
            assert [token for _, own in found for token in tokens[own]] == tokens
            assert all(set() < set(tokens[own]) <= set(tokens[seen]) for seen, own in found)
            assert all(len(tokens[seen]) <= room for seen, _ in found)


def test_a_text_is_split_after_a_sentence_or_else_a_word_or_else_anywhere(classifier_folder):
    text = "the cat sat on. we play a 123 1234567890 day"
    encoding = load_tokenizer(open_checkpoint(str(classifier_folder)), 999).backend.encode(
        text, add_special_tokens=False
    )
    breaks = Breaks.of(text, encoding)
    pieces = [(piece.start, piece.stop) for piece in breaks.pieces(len(encoding), 7)]
    assert pieces == [(0, 5), (5, 11), (11, 18), (18, 22)]
    assert [breaks.middle(slice(*piece)) for piece in [(0, 22), (5, 11), (11, 18)]] == [5, 3, 0]
