import itertools

import pytest
import tokenizers

from burnish import BurnishError
from burnish.data.pairs import Layout, bare_ids, shares
from burnish.models.loading import open_pretrained
from tests.tiny import write_bert, write_gpt2, write_llama, write_roberta


@pytest.mark.parametrize("write", [write_bert, write_roberta, write_gpt2, write_llama])
def test_joining_and_cutting_give_what_the_tokenizer_itself_would(write, tmp_path):
    tokenizer = open_pretrained(str(write(tmp_path / "model")), "sequence").tokenizer
    reference = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    some = ["1", "12345", "67890", "3141592653589"]
    for limit, count in itertools.product((9, 10, 64), (1, 2)):
        reference.enable_truncation(limit)
        layout = Layout(tokenizer, count)
        for texts in itertools.product(some, repeat=count):
            bare = bare_ids(tokenizer, texts)
            kept = shares([len(ids) for ids in bare], layout.room(limit))
            ids, types = layout.join([ids[:length] for ids, length in zip(bare, kept, strict=True)])
            wanted = reference.encode(*texts)
            assert (ids.tolist(), types.tolist()) == (wanted.ids, wanted.type_ids)


def test_a_limit_that_special_tokens_fill_is_refused(classifier_folder):
    with pytest.raises(BurnishError, match="no room for text beside 3 special tokens"):
        Layout(open_pretrained(str(classifier_folder), "sequence").tokenizer, 2).room(4)
