"""Calls are read, and answers are written, as each family's own template has them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.data.call_formats import CALL_FORMATS, Call, MalformedCall
from burnish.data.chat_encoding import ChatEncoder
from burnish.data.chat_template import ChatTemplate
from burnish.data.conversation import Conversation, Remarks, message
from burnish.data.table import Tally
from burnish.data.tokenizer import Tokenizer
from burnish.data.tool_turns import ToolTurns, assistant_message, tool_message
from burnish.errors import BurnishError
from tests.chats import tokenizer_for, trl_template

TYPES = {"count": "integer", "text": "string", "digits": "string", "items": "array", "table": "object"}
PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": "Any."} for name, kind in TYPES.items()},
}
TOOLS = [{"type": "function", "function": {"name": "note", "description": "Notes.", "parameters": PARAMETERS}}]
FULL = Call("note", {"count": -1, "text": 'a "b",\nc: é', "digits": "12", "items": [1, "b", True], "table": {"k": 1.5}})
# With the tokens at which each model stops.
ENDS = {
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_coder"), ("<|im_end|>",)),
    **dict.fromkeys(("lfm2_2_5", "lfm2_2_5_v4", "lfm2_v2", "olmo3_instruct"), ("<|im_end|>",)),
    **dict.fromkeys(("llama3_1", "llama3_2"), ("<|eot_id|>",)),
    **dict.fromkeys(("gemma4", "gemma4_v2", "gemma4_v10"), ("<turn|>", "<|tool_response>")),
    "mistral_medium_3_5": ("</s>",),
}


def tokenizer_with(source, ends):
    backend = tokenizer_for(source)._tokenizer
    template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": ends[0]})
    return Tokenizer(backend, 0, [backend.token_to_id(end) for end in ends], backend.get_vocab_size(), template)


@pytest.mark.peer
@pytest.mark.parametrize("name", ENDS)
def test_a_turn_that_training_teaches_is_read_back_and_its_answers_follow_as_in_the_template(name):
    tokenizer = tokenizer_with(trl_template(name), ENDS[name])
    turns = ToolTurns(tokenizer, TOOLS)
    calls = [FULL] if name.startswith("llama") else [FULL, Call("note", {})]
    reply = assistant_message("", "", calls, 0)
    chat = ChatEncoder(tokenizer, system=None)
    remarks = Remarks("row 1", Tally())
    asked = Conversation([message("user", "Hi")], TOOLS)
    prompt = chat.render_prompt(asked, remarks)
    (ids,) = chat.encode_answers([prompt], chat.encode_prompts([prompt]), [chat.render_answer(prompt, reply, remarks)])
    assert turns.read(tokenizer.decode_completions([ids])[0]) == ("", "", calls)

    answers = [tool_message(call, number, f"Noted {number}.") for number, call in enumerate(calls)]
    whole = tokenizer.template.render(asked.then(reply, *answers), "", add_generation_prompt=True)
    assert whole.endswith(tokenizer.spell(ids[-4:]) + tokenizer.spell(turns.encode_answers(answers, asked)))


@pytest.mark.peer
@pytest.mark.parametrize(("name", "end"), [("smollm2", "<|im_end|>"), ("glm4moe", "<|observation|>")])
def test_a_template_with_no_calls_or_with_those_of_another_family_is_refused(name, end):
    with pytest.raises(BurnishError, match=r"calls Burnish can read.*chatml"):
        ToolTurns(tokenizer_with(trl_template(name), [end]), TOOLS)


def test_a_template_that_only_describes_calls_is_read_by_its_description():
    source = (
        "{% if tools %}Write <tool_call>JSON</tool_call>. {{ tools | tojson }}{% endif %}"
        "{% for each in messages %}<|turn|>{{ each.content }}<|end|>{% endfor %}<|turn|>"
    )
    tokenizer = tokenizer_with(source, ["<|end|>"])
    turns = ToolTurns(tokenizer, TOOLS)
    written = '<tool_call>{"name": "note"}</tool_call>'
    assert turns.read(f"<think>{written}</think> So: {written}") == (written, "So:", [Call("note", {})])
    answer = turns.encode_answers([tool_message(FULL, 0, "Done.")], Conversation([]))
    assert tokenizer.spell(answer) == "<|turn|>Done.<|end|><|turn|>"


@pytest.mark.parametrize(
    ("family", "turn"),
    [
        ("Mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]'),
        ("Mistral", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}'),
        ("Granite 3", '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]'),
        ("Llama 3", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>'),
    ],
)
def test_other_spellings_are_read(family, turn):
    assert CALL_FORMATS[family].read(turn) == ("", [Call("f", {"a": 1})])


def test_an_answer_in_json_is_no_call():
    assert CALL_FORMATS["Llama 3"].read('{"name": "Ann"}') == ('{"name": "Ann"}', [])


@pytest.mark.parametrize(
    ("family", "body"),
    [
        *(("Hermes", body) for body in ("", "[]", "{", '{"name": 1}', '{"name": "f", "arguments": [1]}', "[" * 10**5)),
        *(("Hermes", f'{{"name": "f", "arguments": {{"a": {value}}}}}') for value in ("NaN", '"\\ud800"', "9" * 10**4)),
        *(("OLMo 3", body) for body in ("f(1)", "f(a=print(1))", "f(**a)", "a.f()", "import os", "f(a={1})", "f(\0)")),
        ("Qwen3.5", "<function=f><parameter=a>1</function>"),
        ("Gemma 4", 'call:f{a:<|"|>b}'),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_malformed_call_stays_among_the_words_and_nothing_of_it_is_run(family, body, capsys):
    call_format = CALL_FORMATS[family]
    turn = call_format.opening + body + call_format.closing
    words, (call,) = call_format.read(turn)
    assert words == turn and isinstance(call, MalformedCall) and not capsys.readouterr().out


PIECES = [*"{}[](),:='\"\\\n", "name", "arguments", "1", "<function=f>", "</function>", "call:f", "[ARGS]", '<|"|>']


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(list(CALL_FORMATS.values())), st.lists(st.sampled_from(PIECES), max_size=12))
def test_whatever_follows_an_opening_is_a_call_or_a_malformed_one(call_format, pieces):
    _, calls = call_format.read(call_format.opening + "".join(pieces) + (call_format.closing or ""), TOOLS)
    assert calls and json.dumps(calls)
