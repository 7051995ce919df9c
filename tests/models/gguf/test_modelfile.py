"""The Modelfile for Ollama."""

import pytest

from burnish.data.chat_template import ChatTemplate
from burnish.data.settings import DataSettings
from burnish.models.gguf.modelfile import Frames, frames_of, modelfile_text
from tests import tiny
from tests.models.gguf.tiny_models import usual_tokenizer


def modelfile(chats=True, system=None, stop_texts=(), has_tools=False, **templates):
    data = DataSettings(system=system, templates=templates)
    return modelfile_text(usual_tokenizer(), "<s>", chats, data, stop_texts, has_tools)


def frames_in(source):
    return frames_of(ChatTemplate(source, {"bos_token": "<s>"}), "<s>")


def test_it_has_the_template_the_system_prompt_and_all_that_stops_a_reply():
    assert modelfile(system='Say "arr".\nEnd with "yo"', stop_texts=["\n\n", "</s>"]).splitlines() == [
        "FROM ./model.gguf",
        r'TEMPLATE """{{ if .System }}{{ "<|turn|>system\n" }}{{ .System }}{{ "<|end|>\n<|turn|>user\n" }}',
        r'{{- else }}{{ "<|turn|>user\n" }}{{ end }}',
        "{{- range .Messages }}",
        r'{{- if eq .Role "user" }}{{ .Content }}{{ "<|end|>\n<|turn|>assistant\n" }}',
        r'{{- else if eq .Role "assistant" }}{{ .Content }}{{ "<|end|>\n<|turn|>user\n" }}{{ end }}',
        '{{- end }}"""',
        'SYSTEM """Say "arr".',
        'End with "yo""""',
        'PARAMETER stop """</s>"""',
        'PARAMETER stop """<|end|>"""',
        'PARAMETER stop """',
        "",
        '"""',
    ]


def test_a_model_of_plain_prompts_gets_them_as_they_are():
    assert 'TEMPLATE """{{ .Prompt }}"""' in modelfile(chats=False)


def test_a_model_with_tools_gets_no_template_that_would_leave_them_out(caplog):
    assert "TEMPLATE" not in modelfile(has_tools=True)
    assert "has no TEMPLATE" in caplog.text


@pytest.mark.parametrize("system", ['a """\nFROM other', "no\u00a0break"])
def test_a_value_that_ollama_would_misread_is_left_out_with_a_warning(system, caplog):
    assert modelfile(system=system) == modelfile()
    assert "leaves out SYSTEM" in caplog.text


def test_a_default_system_message_is_part_of_the_template():
    default = "{% if messages[0].role != 'system' %}Be kind. {% endif %}"
    assert frames_in(default + tiny.CHAT_TEMPLATE).without_system == "Be kind. <s><|turn|>user\n"


def test_quotes_braces_and_unprintable_characters_of_a_template_are_constants():
    template = Frames('"""\n', "", "{{ \\ \u00a0", "", "").go_template()
    assert r'{{ "\"\"\"\n" }}' in template
    assert r'{{ "{{ \\ \U000000a0" }}' in template


@pytest.mark.parametrize(
    "content",
    [
        "{{ message.content | trim }}",
        "{{ message.content.split('</think>')[-1] }}",
        "{{ loop.index }}{{ message.content }}",
        "{{ strftime_now('%Y') }}{{ message.content }}",
        "{{ raise_exception('No.') if message.role == 'system' else message.content }}",
    ],
)
def test_a_chat_template_that_does_more_than_frame_each_turn_has_no_counterpart(content):
    assert frames_in(tiny.CHAT_TEMPLATE.replace("{{ message.content }}", content)) is None


def test_a_prompts_form_is_in_the_template_or_is_named_as_missing(caplog):
    assert r'''"""{{ "Q: " }}{{ .Prompt }}{{ "\nA:" }}"""''' in modelfile(chats=False, prompt="Q: {question}\nA:")
    assert caplog.text == ""
    assert modelfile(prompt="Q: {question}") == modelfile()
    assert modelfile(chats=False, prompt="{one}: {other}") == modelfile(chats=False)
    assert caplog.text.count("lacks data.templates.prompt") == 2
