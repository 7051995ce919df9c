"""From a checkpoint's files to a model, in two steps.

`open_pretrained` finds the checkpoint's family, checks its config and reads its tokenizer, all of which is quick. A
task then adjusts the `Pretrained` that it gives, and can plan with its `shapes`. `load` fetches the weights last.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from burnish.data.tokenizer import Tokenizer, load_tokenizer
from burnish.errors import BurnishError, listing, suggest
from burnish.hub import CONFIG, Checkpoint, open_checkpoint
from burnish.mesh.layout import fetch, put
from burnish.mesh.products import Precision
from burnish.models.bart import BART
from burnish.models.bert import BERT, DISTILBERT, MPNET, ROBERTA, XLM_ROBERTA
from burnish.models.checkpoint_weights import read_weights
from burnish.models.embedding import REPLY, Embedder, EmbeddingHead
from burnish.models.family import Config, Family
from burnish.models.frozen import own_storage, storage_by_name, with_stored_shapes
from burnish.models.gemma2 import GEMMA2
from burnish.models.gemma3 import GEMMA3
from burnish.models.gemma4 import GEMMA4
from burnish.models.gpt2 import GPT2
from burnish.models.granite import GRANITE
from burnish.models.lfm2 import LFM2
from burnish.models.llama import LLAMA, MISTRAL
from burnish.models.lora import Adaptation, adaptation_for, with_adapters
from burnish.models.ministral3 import MINISTRAL3
from burnish.models.mixtral import MIXTRAL
from burnish.models.model import USES, HeadKind, Model, SequenceHead
from burnish.models.modernbert import MODERNBERT
from burnish.models.nearest import nearest_family
from burnish.models.olmo3 import OLMO3
from burnish.models.peft_config import PeftAdapter, open_adapter
from burnish.models.peft_tensors import AdapterContents, config_changes_for, contents_of
from burnish.models.phi3 import PHI3
from burnish.models.qwen import QWEN2, QWEN3
from burnish.models.qwen3_5 import QWEN3_5
from burnish.models.qwen3_moe import QWEN3_MOE
from burnish.models.sentence_files import EMBEDDER_FILES, dense_checkpoints, is_sentence_encoder, read_embedder
from burnish.models.settings import LoraSettings
from burnish.models.smollm3 import SMOLLM3
from burnish.models.t5 import T5
from burnish.models.word_vectors import with_word_vectors
from burnish.models.wrappers import TEXT_CONFIG, WRAPPERS, Wrapping, wrapping_of
from burnish.transformer.body import UNLIMITED
from burnish.transformer.primitives import Linear
from burnish.transformer.storage import Storage
from burnish.weights import (
    Weights,
    changed,
    declared,
    initialised,
    weights_of,
    with_weights,
)

# It takes a sentence encoder's states to the size at which tanh begins to bend.
_POOLER_GAIN = 2

FAMILIES: dict[str, Family] = {
    "gpt2": GPT2,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "mixtral": MIXTRAL,
    "qwen3_5_text": QWEN3_5,
    "lfm2": LFM2,
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3,
    "gemma4_text": GEMMA4,
    "phi3": PHI3,
    "smollm3": SMOLLM3,
    "granite": GRANITE,
    "olmo3": OLMO3,
    "ministral3": MINISTRAL3,
    "t5": T5,
    "bart": BART,
    "bert": BERT,
    "distilbert": DISTILBERT,
    "roberta": ROBERTA,
    "xlm-roberta": XLM_ROBERTA,
    "mpnet": MPNET,
    "modernbert": MODERNBERT,
}
"""Every family that can be loaded, by the `model_type` of its config.json."""

_VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json")


def open_pretrained(
    name: str,
    head: HeadKind,
    revision: str | None = None,
    dropout: float | None = None,
    changes: Mapping[str, Any] | None = None,
    base: str | None = None,
    base_revision: str | None = None,
    text_only: bool = False,
) -> "Pretrained":
    """Opens a folder or a Hub id, and refuses what Burnish cannot follow. `changes` replaces entries of its config.

    If it is an adapter, `base` and `base_revision` replace those that the adapter names. If it wraps a text model,
    `changes` apply to that, and `text_only` leaves out the wrapper.
    """
    changes = dict(changes or {})
    checkpoint = open_checkpoint(name, revision)
    adapter = open_adapter(checkpoint, base, base_revision)
    stored_values = checkpoint.json(CONFIG) if adapter is None else adapter.model_config
    wrapping = wrapping_of(name, stored_values, checkpoint if adapter is None else adapter.base)
    if wrapping is not None:
        stored_values = wrapping.text_values
        changes |= Config(name, {TEXT_CONFIG: changes.pop(TEXT_CONFIG, None)}).get(TEXT_CONFIG, {})
    if text_only:
        wrapping = None
    config = Config(name, stored_values | changes, dropout)
    family = _family_of(config, head, wrapping)

    config.require("quantization_config", None)
    if adapter is not None:
        config = replace(config, values={**config.values, **config_changes_for(adapter, family, config, head)})
    body = family.build(config, head).body
    config.require("is_causal", body.causal)
    # Building has read every key that means something to this family and head.
    if "per_layer_config" not in config.read_keys:
        config.require("per_layer_config", {})
    for key in changes:
        if key not in stored_values and key not in config.read_keys:
            model_type = config.get("model_type", "")
            raise BurnishError(
                f'model.config.{key} means nothing to a "{model_type}" model.{suggest(key, config.read_keys)}'
            )

    rows = body.embeddings.words.rows
    embedder = None
    if head == "embedding":
        embedder = read_embedder(_with_modules(checkpoint, adapter), body.max_length, body.width)
    if adapter is None:
        tokenizer = load_tokenizer(checkpoint, rows)
        return Pretrained(checkpoint, config, family, head, tokenizer, checkpoint, embedder=embedder, wrapping=wrapping)

    described_by = adapter.checkpoint_with(_VOCABULARY_FILES)
    return Pretrained(
        adapter.base,
        config,
        family,
        head,
        load_tokenizer(described_by, rows),
        described_by,
        embedder=embedder,
        lora=LoraSettings(),
        adapter=adapter,
        wrapping=wrapping,
    )


def _with_modules(checkpoint: Checkpoint, adapter: PeftAdapter | None) -> Checkpoint:
    """The one that holds the modules of sentence-transformers. An adapter may have its own."""
    return checkpoint if adapter is None else adapter.checkpoint_with(EMBEDDER_FILES)


def _family_of(config: Config, head: HeadKind, wrapping: Wrapping | None) -> Family:
    name = config.model_name
    model_type = config.get("model_type", "")
    if not model_type:
        raise BurnishError(f"{name} has no model_type in its config.json, so it is not a Transformers checkpoint.")
    if model_type not in FAMILIES:
        raise _unsupported(config)
    family = FAMILIES[model_type]
    if wrapping is not None:
        family = wrapping.wrapper.around(family)
        model_type = wrapping.outer["model_type"]
    if head not in family.architectures:
        able = [other for other, heads in _heads_by_type().items() if head in heads]
        raise BurnishError(
            f'{name} is a "{model_type}" model, which cannot {USES[head]}. These can: {listing(able, len(able))}.'
        )
    return family


def _heads_by_type() -> dict[str, Mapping[HeadKind, str]]:
    """Every `model_type` that loads, with its heads."""
    of_families = {model_type: family.architectures for model_type, family in FAMILIES.items()}
    of_wrappers = {model_type: wrapper.architectures for model_type, wrapper in WRAPPERS.items()}
    return of_families | of_wrappers


def _unsupported(config: Config) -> BurnishError:
    supported = _heads_by_type()
    sentences = [f'{config.model_name} has the architecture "{config.get("model_type", "")}", which is not supported.']
    if nearest := nearest_family(config, supported):
        sentences.append(
            f'The nearest that works is "{nearest}". That is another model, so start from a checkpoint of it, '
            "and leave this one's model_type as it is."
        )
    return BurnishError(" ".join([*sentences, f"Supported: {listing(supported, len(supported))}."]))


@dataclass(frozen=True)
class Pretrained:
    """A checkpoint that has been checked, with everything but its weights, which are slow to fetch."""

    checkpoint: Checkpoint
    """Holds the weights. Under an adapter, it is the base."""
    config: Config
    family: Family
    head: HeadKind
    tokenizer: Tokenizer
    tokenizer_checkpoint: Checkpoint
    """Holds the tokenizer's files. An adapter may have its own."""
    seed: int | None = None
    """Draws the weights that the checkpoint does not give. Without it, a missing head is an error."""
    random: bool = False
    """Whether all weights are drawn from the seed, and none read from the checkpoint."""
    word_vectors: str | None = None
    """A file of vectors that fill the word embeddings of a random model."""
    embedder: Embedder | None = None
    """How texts become vectors. It is set for the head "embedding" alone."""
    new_output: bool = False
    """Whether the head's last layer is drawn even if the checkpoint has one, as for other labels."""
    output_bias: tuple[float, ...] | None = None
    """The values at which the bias of a new last layer starts."""
    lora: LoraSettings | None = None
    adapter: PeftAdapter | None = None
    """The one that `lora` starts from, in place of new adapters."""
    added_tokens: tuple[str, ...] = ()
    """Those of `model.add_tokens`, whose rows LoRA trains."""
    new_rows: tuple[int, ...] = ()
    """The ids of tokens that the checkpoint's weights know nothing of."""
    critic: int = 0
    """The number of outputs of a value head, or 0 for none."""
    precision: Precision = "float32"
    remat: bool = False
    storage: Storage | None = None
    """Of frozen weights. None leaves each in the type that the checkpoint has it in."""
    frozen: bool = False
    """Whether nothing will train the model, so that `storage` applies without adapters too."""
    only_trained: bool = False
    """Whether `load` leaves the frozen weights as shapes, because another model holds them."""
    wrapping: Wrapping | None = None
    """The vision or audio model around the text model. `config` and `shapes` describe the text model alone."""

    @cached_property
    def _plain_shapes(self) -> Model:
        return self.family.build(self.config, self.head)

    @property
    def dense_checkpoints(self) -> dict[str, Checkpoint]:
        """Where each of the embedder's Dense layers lies, by what the names of its weights begin with."""
        if self.embedder is None or not self.embedder.dense:
            return {}
        return dense_checkpoints(_with_modules(self.checkpoint, self.adapter))

    @cached_property
    def adapter_contents(self) -> AdapterContents | None:
        if self.adapter is None or self.lora is None:
            return None
        return contents_of(self.adapter, self.family, self.config, self.head)

    @property
    def _adaptation(self) -> Adaptation:
        assert self.lora is not None
        token_ids = [self._id_of(token) for token in dict.fromkeys([*self.added_tokens, *(self.lora.tokens or ())])]
        start = None if self.adapter_contents is None else self.adapter_contents.adaptation
        return adaptation_for(self._plain_shapes, self.lora, token_ids, start)

    def _id_of(self, token: str) -> int:
        token_id = self.tokenizer.backend.token_to_id(token)
        if token_id is None or token_id >= self.tokenizer.vocabulary_rows:
            raise BurnishError(
                f'lora.tokens: "{token}" is no token of {self.checkpoint.name}. To make it one, use model.add_tokens.'
            )
        return token_id

    @property
    def is_own_reference(self) -> bool:
        """Whether the model in training is the starting model once its adapters are off."""
        return self.lora is not None and self.adapter is None and not self.lora.also_train

    @cached_property
    def _adapted_shapes(self) -> Model:
        model = self._plain_shapes
        body = changed(model.body, precision=self.precision, remat=self.remat)
        model = changed(model, body=body)
        return model if self.lora is None else with_adapters(model, self._adaptation)

    @cached_property
    def storages(self) -> dict[str, Storage | None]:
        """By name, the type of each weight that `storage` applies to."""
        if self.random:
            return {}
        return storage_by_name(self._adapted_shapes, self.storage, all_frozen=self.frozen and self.lora is None)

    @cached_property
    def shapes(self) -> Model:
        """The model with a shape in place of each weight. The config stands in for the files in stating their type."""
        stated_type = self.config.values.get("dtype") or self.config.values.get("torch_dtype")
        model = with_stored_shapes(self._adapted_shapes, self.storages, own_storage(str(stated_type)))
        if self.critic:
            critic = Linear("critic", model.body.width, self.critic, ("embed", None), deviation=0.0)
            model = changed(model, critic=critic)
        if self.embedder is not None:
            model = Model(model.body, EmbeddingHead.of(self.embedder, model.body, model.head.pooler))
        return model

    @property
    def usual_length(self) -> int:
        """The model's limit on tokens; or where it has none, the length that it was trained on."""
        limit = self.shapes.body.max_length if self.embedder is None else self.embedder.max_length
        if limit == UNLIMITED:
            return self.config.get("n_positions", 512)
        return limit

    def configured(self, values: Mapping[str, Any], new_output: bool = False) -> "Pretrained":
        """A copy with other entries in its config, which an export then holds. A value of None removes its entry."""
        kept = {key: value for key, value in self.config.values.items() if key not in values}
        added = {key: value for key, value in values.items() if value is not None}
        config = replace(self.config, values=kept | added)
        return replace(self, config=config, new_output=new_output or self.new_output)

    def with_tokens(self, tokens: Sequence[str]) -> "Pretrained":
        """A copy in which each of these texts is one token. Its tables grow only if they have no rows to spare."""
        if not tokens:
            return self
        if not all(token.strip() for token in tokens):
            raise BurnishError("model.add_tokens holds a blank text. Each must have a character that is not a space.")
        tokenizer = self.tokenizer.with_tokens(tokens)
        new_rows = set(range(self.tokenizer.backend.get_vocab_size(), tokenizer.backend.get_vocab_size()))
        new_rows.update(self.new_rows, range(self.tokenizer.vocabulary_rows, tokenizer.vocabulary_rows))
        grown = self.configured({"vocab_size": tokenizer.vocabulary_rows})
        return replace(grown, tokenizer=tokenizer, added_tokens=tuple(tokens), new_rows=tuple(sorted(new_rows)))

    def load(self) -> Model:
        """The model with the checkpoint's weights. It logs those that are new or left unused."""
        if self.embedder is not None and self.embedder.separate:
            return self._load_two_encoders(self.embedder)
        if self.random:
            return self._random_model()
        weights = read_weights(self)
        return self._model_with(weights | self._fresh_pooler(weights))

    def _fresh_pooler(self, read: Weights) -> Weights:
        """A sentence encoder was trained without BERT's pooler, which then only blurs and shrinks its states.

        So under a new head the pooler starts by passing them on. An adapter goes onto the checkpoint's own.
        """
        head = self.shapes.head
        if not isinstance(head, SequenceHead) or head.pooler is None or head.activation != "tanh":
            return {}
        has_new_head = head.output.weight.name not in read
        if not has_new_head or self.lora is not None or self.frozen or not is_sentence_encoder(self.checkpoint):
            return {}
        weight = head.pooler.weight
        return {weight.name: put(_POOLER_GAIN * np.eye(self.shapes.body.width, dtype=np.float32), weight.dims)}

    def _model_with(self, weights: Weights) -> Model:
        """The model with these weights, and initial values for all others."""
        if self.output_bias is not None:
            bias = self.shapes.head.output.bias
            if bias is not None:
                weights = {bias.name: put(np.array(self.output_bias, np.float32), bias.dims)} | weights
        model = with_weights(self.shapes, weights)
        if not self.only_trained:
            return initialised(model, self.seed or 0)
        trained = [weight for weight in declared(model) if weight.role != "frozen"]
        return with_weights(model, weights_of(initialised(trained, self.seed or 0)))

    def _random_model(self) -> Model:
        # A checkpoint holds sinusoidal positions as a table like any other, but nothing here would compute them.
        self.config.require("sinusoidal_pos_embds", False)
        model = self._model_with({})
        if self.word_vectors is None:
            return model
        words = model.body.embeddings.words.weight
        table = with_word_vectors(fetch(words.value), Path(self.word_vectors), self.tokenizer)
        return with_weights(model, {words.name: put(table, words.dims)})

    def _load_two_encoders(self, embedder: Embedder) -> Model:
        """A reply encoder that the checkpoint lacks starts as a copy of the query encoder."""
        query_model = replace(self, embedder=replace(embedder, separate=False)).load()
        reply_checkpoint = replace(self.checkpoint, subfolder=f"{REPLY}/")
        if reply_checkpoint.file(CONFIG) and not self.random:
            reply_model = replace(self, checkpoint=reply_checkpoint, embedder=Embedder(embedder.max_length)).load()
        else:
            reply_model = query_model
        # An update overwrites a trained weight's array, so only the frozen ones can be shared.
        reply_weights = {
            f"{REPLY}.{weight.name}": weight.value if weight.role == "frozen" else jax.tree.map(jnp.copy, weight.value)
            for weight in declared(reply_model.body)
        }
        return with_weights(self.shapes, weights_of(query_model) | reply_weights)
