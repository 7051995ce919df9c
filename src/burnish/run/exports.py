"""Writing a task's model for other libraries to load, with a model card that says how to feed it."""

import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from burnish.errors import BurnishError, brief, listing
from burnish.models.export import check_adapter_can_be_exported, export, export_adapter, tensors_by_subfolder
from burnish.models.gguf.families import conversion_of
from burnish.models.gguf.modelfile import MODELFILE, modelfile_text
from burnish.models.gguf.vocabulary import vocabulary_of
from burnish.models.gguf.writer import GGUF_FILE, GgufDtype, write_gguf
from burnish.models.loading import Pretrained
from burnish.models.lora import trained_weights
from burnish.models.model import Model
from burnish.models.tensors import Dtype, bytes_of
from burnish.run.export_folder import CARD
from burnish.run.memory import size_text
from burnish.run.setup import Setup
from burnish.tasks.markdown import as_code, as_text
from burnish.tasks.prompting import Prompting
from burnish.tasks.task import task_name
from burnish.weights import changed

logger = logging.getLogger(__name__)

_QUANTISED = {"int8": "int8", "nf4": "NF4"}


def checked_dtype(dtype: str | None, adapter: bool, gguf: bool) -> str:
    """The type of an export's weights. It refuses options that do not go together."""
    if adapter and gguf:
        raise BurnishError("A GGUF export has the adapter merged into the model. Remove --adapter or --gguf.")
    if dtype is None:
        return "float16" if gguf else "float32"
    offered = get_args(GgufDtype) if gguf else get_args(Dtype)
    if dtype not in offered:
        remedy = " For that type, add --gguf." if dtype in get_args(GgufDtype) else ""
        raise BurnishError(
            f"The dtype of an export is {brief(dtype)}, but should be one of {listing(offered)}.{remedy}"
        )
    return dtype


def write_result(setup: Setup, model: Model, folder: Path) -> None:
    """What a run's model/ holds."""
    write = write_adapter if _keeps_adapter_apart(setup) else write_model
    write(setup, model, folder)


def write_model(setup: Setup, model: Model, folder: Path, dtype: Dtype = "float32") -> None:
    """The whole model, with any adapter merged."""
    embedder = setup.pretrained.embedder
    library = "sentence-transformers" if embedder and embedder.portable else "transformers"
    pretrained, model = _without_critic(setup.pretrained, model)
    export(pretrained, model, folder, _model_card(setup, library), dtype)


def write_adapter(setup: Setup, model: Model, folder: Path, dtype: Dtype = "float32") -> None:
    """The LoRA adapter alone, as PEFT loads it."""
    base = setup.recipe.model
    pretrained, model = _without_critic(setup.pretrained, model)
    export_adapter(pretrained, model, folder, _model_card(setup, "peft"), base.name, base.revision, dtype)


def write_for_llama_cpp(setup: Setup, load_model: Callable[[], Model], folder: Path, dtype: GgufDtype) -> None:
    """The whole model as GGUF, with Ollama's Modelfile. What cannot be written is refused before `load_model`."""
    recipe = setup.recipe
    tokenizer = setup.pretrained.tokenizer
    conversion = conversion_of(setup.pretrained)
    has_tools = recipe.env.has_tools
    chats = has_tools or Prompting(recipe.data, setup.pretrained).chat
    vocabulary = vocabulary_of(tokenizer, chats)
    caveats = list(vocabulary.caveats)
    if setup.pretrained.wrapping is not None:
        caveats.append("The GGUF file holds the text model alone, without vision or audio.")
    for caveat in caveats:
        logger.warning(caveat)

    _, model = _without_critic(setup.pretrained, load_model())
    write_gguf(folder / GGUF_FILE, conversion, vocabulary, model, dtype)
    modelfile = modelfile_text(tokenizer, vocabulary.opening, chats, recipe.data, recipe.decode.stop, has_tools)
    (folder / MODELFILE).write_text(modelfile, encoding="utf-8", newline="")
    how_to_run = (
        f"{as_code(GGUF_FILE)} has the weights in {dtype}. Serve it with `llama-server -m {GGUF_FILE}`, or give it to "
        f"Ollama with `ollama create NAME -f {MODELFILE}`."
    )
    card = _model_card(setup, "gguf", ["## Running it", how_to_run, *map(as_text, caveats)])
    (folder / CARD).write_text(card, encoding="utf-8")


def exported_bytes(setup: Setup) -> int:
    """The size of the weights in a run's model/, from their shapes."""
    pretrained, model = _without_critic(setup.pretrained, setup.pretrained.shapes)
    if _keeps_adapter_apart(setup):
        return sum(bytes_of(weight, "float32") for weight in trained_weights(model).values())
    subfolders = tensors_by_subfolder(pretrained, model).values()
    return sum(bytes_of(tensor, "float32") for tensors in subfolders for tensor in tensors.values())


def check_result(setup: Setup) -> None:
    """Before training: refuses a model/ that could never be written."""
    if _keeps_adapter_apart(setup):
        check_adapter_can_be_exported(setup.pretrained, "Remove lora.merge=false.")


def warn_if_no_room(setup: Setup) -> None:
    run_folder = Path(setup.recipe.out or ".").absolute()
    existing = next(path for path in (run_folder, *run_folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    needed = exported_bytes(setup)
    if free >= needed:
        return
    remedy = "Make room before the run ends."
    if setup.recipe.lora is not None and setup.recipe.lora.merge:
        remedy = "Make room before the run ends, or set lora.merge=false to write the adapter alone."
    logger.warning(
        "The trained model will take %s, but the disk that holds %s has %s free. %s",
        size_text(needed),
        run_folder,
        size_text(free),
        remedy,
    )


def _keeps_adapter_apart(setup: Setup) -> bool:
    return setup.recipe.lora is not None and not setup.recipe.lora.merge


def _without_critic(pretrained: Pretrained, model: Model) -> tuple[Pretrained, Model]:
    """PPO's value head serves training only."""
    return replace(pretrained, critic=0), changed(model, critic=None)


def _model_card(setup: Setup, library: str, on_format: Sequence[str] = ()) -> str:
    start = setup.recipe.model
    # A run that began with an adapter has trained that further, so its base is the adapter's.
    base, revision = (start.name, start.revision) if start.base is None else (start.base, start.base_revision)
    is_on_hub = revision is not None
    is_fine_tuned = start.weights == "pretrained"

    metadata = [f"library_name: {library}"]
    if is_on_hub and is_fine_tuned:
        metadata.append(f"base_model: {base}")
    metadata.append("tags: [burnish]")

    name = base if is_on_hub else Path(base).name
    origin = "fine-tuned" if is_fine_tuned else "trained from random weights"
    paragraphs = [
        "\n".join(["---", *metadata, "---"]),
        f"# {as_text(name)}, {origin}",
        f"Trained by Burnish on the task {as_code(task_name(setup.recipe.task))}.",
        *_on_quantisation(setup, is_adapter=library == "peft"),
        *on_format,
        "## Input format",
        setup.task.predictor.usage(),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _on_quantisation(setup: Setup, is_adapter: bool) -> list[str]:
    """A paragraph, if adapters were trained on a quantised base. Without them, `storage` touches no exported weight."""
    storage = _QUANTISED.get(setup.recipe.model.storage or "")
    if storage is None or setup.recipe.lora is None:
        return []
    if is_adapter:
        return [
            f"This adapter was trained on the base model quantised to {storage}. On the base model's own weights, or "
            "on another library's quantisation of them, its outputs differ from those that were evaluated."
        ]
    return [
        f"The base model was quantised to {storage} for training. These weights are the quantised ones, widened again, "
        "with the LoRA adapter merged. So they are the model that was evaluated, up to the rounding of their type."
    ]
