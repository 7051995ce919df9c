"""`burnish.load`: a model that is loaded once, and then predicts as often as it is asked."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError
from burnish.hub import ADAPTER_CONFIG, CONFIG, open_checkpoint
from burnish.mesh.cluster import working
from burnish.mesh.layout import Layout
from burnish.models.sentence_files import is_sentence_encoder
from burnish.recipe.reading import Overrides, Source, as_keys
from burnish.run.inference import Inference, open_for_inference
from burnish.run.memory_advice import advising_on_memory
from burnish.training.folder import RunFolder

# By how the name of a checkpoint's class in Transformers ends.
_TASKS_OF_CLASSES = {
    **dict.fromkeys(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"), "text-generation"),
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMultipleChoice": "multiple-choice",
    "ForMaskedLM": "fill-mask",
}
# By the `task_type` of a PEFT adapter.
_TASKS_OF_ADAPTERS = {
    **dict.fromkeys(("CAUSAL_LM", "SEQ_2_SEQ_LM"), "text-generation"),
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
}


class LoadedModel:
    """What `load` gives. Several threads may use it, and take turns."""

    def __init__(self, inference: Inference, layout: Layout) -> None:
        self._inference = inference
        self._layout = layout
        self._lock = threading.Lock()

    def predict(self, rows: Any) -> list[dict[str, Any]]:
        """One prediction for each row, as `burnish.predict` gives them.

        The rows are a list of texts or of dictionaries, a table, or a file's `Path`.
        """
        if isinstance(rows, str):  # It may be what a stranger has typed, so it is not taken for the name of a file.
            raise BurnishError("predict takes rows. Give a text in a list, and a file as a Path.")
        if isinstance(rows, list | tuple) and not rows:
            return []
        with self._lock, working(self._layout), advising_on_memory():
            return list(self._inference.predict(rows))


def load(source: Source, overrides: Overrides = ()) -> LoadedModel:
    """Loads a run's trained model, a recipe's starting model, or a model folder or Hub id.

    A bare model's task follows from its config, unless the overrides give one.
    """
    if not isinstance(source, Mapping | None) and _names_a_model(Path(source)):
        name = os.fspath(source)
        overrides = as_keys(overrides)
        task = overrides.get("task") or _task_of_model(name, overrides.get("model.revision"))
        source = {"task": task, "model.name": name}
    inference, layout = open_for_inference(source, overrides)
    with working(layout), advising_on_memory():
        inference.load()
    return LoadedModel(inference, layout)


def _names_a_model(path: Path) -> bool:
    return not (path.is_file() or path.suffix == ".toml" or RunFolder(path).holds_run)


def _task_of_model(name: str, revision: str | None) -> str:
    checkpoint = open_checkpoint(name, revision)
    config = checkpoint.json(CONFIG)
    if is_sentence_encoder(checkpoint):
        return "retrieval"
    classes = [str(each) for each in config.get("architectures") or ()]
    tasks = [task for ending, task in _TASKS_OF_CLASSES.items() if any(each.endswith(ending) for each in classes)]
    if not config:
        task_type = checkpoint.json(ADAPTER_CONFIG).get("task_type")
        tasks = [task for kind, task in _TASKS_OF_ADAPTERS.items() if kind == task_type]
    if not tasks:
        raise BurnishError(
            f'The config of {name} does not say what it is for. Give a task, as in {{"task": "retrieval"}}.'
        )
    is_regression = config.get("problem_type") == "regression" or len(config.get("id2label") or ()) == 1
    if tasks[0] == "text-classification" and is_regression:
        return "text-regression"
    return tasks[0]
