"""A tiny model that calls tools often, and recipes for it.

Each of its calls is one token, and its last layer favours those and the end of a turn. All else is random, so its
log-probabilities still depend on every token before.
"""

import json

import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

from tests import tiny
from tests.training.runs import write_rows

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {{ tool.function.description }} "
    "{{ tool.function.parameters.properties | join(' ') }}\n{% endfor %}"
    "{% for message in messages %}<|turn|>{{ message.role[0] }}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>a{% endif %}"
)
TOOLS = '''
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


def uses_tools(prompts, completions, **columns):
    return [sum(turn["role"] == "tool" for turn in turns) for turns in completions]


class Counter:
    def reset(self, start=0, **row):
        self.total = start
        return f" from {start}"

    def add(self, a: int, b: int) -> int:
        """Adds."""
        self.total += a + b
        return self.total

    def get_reward(self):
        return self.total
'''


def call(name="add", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def write_caller(folder, calls=None):
    calls = calls or [call(a=1, b=2), call(a=500, b=600)]
    folder.mkdir(parents=True)
    tokenizer = tiny.byte_level(["<|end|>", "<|turn|>"], "$A", "$A $B")
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in calls])
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {"eos_token": "<|end|>", "chat_template": TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    config = {"model_type": "gpt2", "vocab_size": tokenizer.get_vocab_size(), "eos_token_id": 0, "n_positions": 128}
    tiny.write_weights(folder, tiny.GPT2 | {"n_layer": 1} | config, "generation")

    weights = load_file(folder / "model.safetensors")
    weights["transformer.ln_f.weight"][0] = 0
    weights["transformer.ln_f.bias"][0] = 1
    table = weights["transformer.wte.weight"]
    favoured = [0, *map(tokenizer.token_to_id, calls)]
    table[favoured] *= 0.3
    table[:, 0] = 0
    table[favoured, 0] = np.log([600, *[1200 / len(calls)] * len(calls)])
    save_file(weights, folder / "model.safetensors")
    return folder


def tool_recipe(folder, tools=TOOLS, calls=None):
    model = write_caller(folder / "start", calls)
    (folder / "tools.py").write_text(tools)
    return {
        "task": "reward-tuning",
        "out": folder / "run",
        "model.name": model,
        "data.train": write_rows(folder / "rows.jsonl", [{"prompt": "12", "start": 5}, {"prompt": "345", "start": 70}]),
        "env.tools": [f"{folder / 'tools.py'}:add"],
        "env.max_turns": 3,
        "reward.0.function": f"{folder / 'tools.py'}:uses_tools",
        "reward.0.form": "messages",
        "decode.max_new_tokens": 40,
        "policy.group_size": 8,
        "train.steps": 1,
    }


def game_recipe(folder, tools=TOOLS):
    recipe = {key: value for key, value in tool_recipe(folder, tools).items() if not key.startswith("reward")}
    return recipe | {"env.tools": None, "env.name": f"{folder / 'tools.py'}:Counter"}
