"""The task `reward-tuning`: reinforcement learning on a model's own completions of prompts.

`RewardRounds.prepare` is one round. It plays episodes (`episodes.py`) and scores them (`rl/rollout.py`), has the method
estimate their advantages (`rl/methods.py`), and packs them into updates (`policy_updates.py`). All of that comes before
the step, which only scores the sampled tokens again, with a gradient.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from burnish.data.columns import Columns
from burnish.data.dataset import Dataset, Record, keep_long_row
from burnish.data.exchanges import with_verdicts
from burnish.data.packing import Batch, LengthBuckets, pack
from burnish.data.table import Row, Tally
from burnish.data.unused import is_part_of_prompt
from burnish.decoding.generate import Decoder
from burnish.decoding.sampling import Sampling
from burnish.errors import BurnishError
from burnish.models.loading import Pretrained
from burnish.models.model import Model
from burnish.noise import fold
from burnish.rl.discriminator import DISCRIMINATOR, Discriminator, discriminator_of
from burnish.rl.env_settings import KEYS_OF_AGENTS
from burnish.rl.episode import Prompt
from burnish.rl.methods import MethodConfig
from burnish.rl.policy_loss import PolicyLoss
from burnish.rl.reward_kinds import build_rewards
from burnish.rl.rewards import Completions, Reward, TrainerState
from burnish.rl.rollout import Rollout, masked_mean, score_episodes
from burnish.rl.symptoms import Symptoms
from burnish.tasks.episodes import Player, player_for
from burnish.tasks.generating import Completer, capacity_for, finish_of, row_keys
from burnish.tasks.policy_updates import PolicyUpdates, episode_example
from burnish.tasks.prompting import PROMPT_FORMS, PROMPT_KEYS, Prompting, interpret_prompts, with_chat_noted
from burnish.tasks.reward_prompts import (
    LoadRewards,
    PromptReader,
    ReferenceUse,
    beside_environment,
    discriminator_table,
    forms_for,
    prompt_of,
    row_for_rewards,
)
from burnish.tasks.settings import TaskSettings
from burnish.tasks.task import Companion, Draw, Prediction, Predictor, Task, TaskKind, TaskObjective, TrainingColumns
from burnish.training.state import MODEL, Evaluation, Models, Round, State
from burnish.training.step import means, measure

_AT_THE_END = TrainerState()
_LEAST_SAMPLES_LOGGED = 4


@dataclass(frozen=True)
class Sampler:
    """Plays episodes for records, and scores them."""

    player: Player
    load_rewards: LoadRewards

    def roll_out(
        self,
        models: Models,
        records: Sequence[Record],
        buckets: LengthBuckets,
        *,
        keys: np.ndarray,
        capacity: int,
        greedy: ArrayLike = False,
        trainer_state: TrainerState = _AT_THE_END,
    ) -> Rollout:
        """`keys`, `capacity` and `greedy` are as `Decoder` takes them. There is a completion for each key."""
        episodes = self.player.play(models[MODEL], list(map(prompt_of, records)), keys, capacity, greedy)
        completions = Completions.of(
            episodes,
            spell=self.player.prompting.tokenizer.spell,
            models=models,
            buckets=buckets,
            group_size=keys.shape[1],
            trainer_state=trainer_state,
        )
        return score_episodes(completions, self.load_rewards())


class RewardRounds:
    """Prepares the rounds of training."""

    def __init__(
        self, settings: TaskSettings, sampler: Sampler, updates: PolicyUpdates, discriminator: Discriminator
    ) -> None:
        self._sampler = sampler
        self._updates = updates
        self._discriminator = discriminator
        self._discriminator_table = discriminator_table(settings)
        self._group_size = settings.policy.samples_per_prompt
        self.prompts_per_round = _prompts_per_round(settings)
        self.completions_per_prompt = self._group_size
        if settings.policy.entry.decodes_greedy:
            self.completions_per_prompt += 1

    def prepare(self, state: State, draw: Draw) -> Round:
        rollout = self._roll_out(state, draw)
        samples = rollout.first_samples(self._group_size)

        if self._is_warming_up(state.step):
            policy_round = Round(updates=[])
        else:
            policy_round = self._updates.round(state, draw, rollout)
        updates = list(policy_round.updates)
        if self._discriminator_table is not None:
            real = [(record["prompt"], record["reference"]) for record in draw.records]
            updates.append(self._discriminator.update(real, samples.id_pairs(), draw.buckets))

        return Round(
            updates=updates,
            carry=policy_round.carry,
            metrics=samples.metrics() | policy_round.metrics,
            samples=samples.samples()[: max(self._group_size, _LEAST_SAMPLES_LOGGED)],
        )

    def _roll_out(self, state: State, draw: Draw) -> Rollout:
        prompt_indices = np.arange(len(draw.records))
        completion_indices = np.arange(self.completions_per_prompt)
        keys = fold(draw.key, "samples", prompt_indices[:, None], completion_indices[None, :])
        # A greedy completion comes after its prompt's samples, and is decoded in the same loop.
        greedy = completion_indices >= self._group_size
        return self._sampler.roll_out(
            state.models,
            draw.records,
            draw.buckets,
            keys=keys,
            capacity=self.prompts_per_round,
            greedy=greedy,
            trainer_state=TrainerState(state.step, draw.steps),
        )

    def _is_warming_up(self, step: int) -> bool:
        """Whether the discriminator still trains alone."""
        return self._discriminator_table is not None and step < self._discriminator_table.warmup_steps


def _prompts_per_round(settings: TaskSettings) -> int:
    batch_size = settings.train.batch_size
    group_size = settings.policy.samples_per_prompt
    if batch_size % group_size != 0:
        raise BurnishError(
            f"train.batch_size counts samples, so it must be a multiple of policy.group_size: "
            f"{batch_size} is not a multiple of {group_size}."
        )
    prompts = batch_size // group_size
    if settings.policy.minibatches > prompts:
        raise BurnishError(
            f"policy.minibatches is {settings.policy.minibatches}, but a rollout has only {prompts} groups. "
            "Lower it, or raise train.batch_size."
        )
    return prompts


@dataclass(frozen=True, kw_only=True)
class RewardEvaluator:
    """Measures the rewards of completions, and on their tokens the entropy and the KL from the starting model."""

    settings: TaskSettings
    prompting: Prompting
    sampler: Sampler
    temperature: float
    """That of training, so that the KL and the entropy can be compared with those that training logs."""

    def __call__(self, models: Models, dataset: Dataset, buckets: LengthBuckets) -> Evaluation:
        rollouts = self._roll_out(models, dataset, buckets)
        loss = PolicyLoss(Sampling(self.temperature), kl_weight=0.0)
        batches = ((loss, batch) for rollout in rollouts for batch in self._pack(rollout, buckets))
        terms = means(measure(batches, models))

        whole = Rollout.join(rollouts)
        metrics = whole.metrics() | {"kl": terms["kl"], "entropy": terms["entropy"], "examples": len(dataset)}
        metrics["reward_deviation"] = float(np.sqrt(masked_mean((whole.rewards - metrics["reward"]) ** 2)))
        return Evaluation(metrics, whole.samples())

    def _roll_out(self, models: Models, dataset: Dataset, buckets: LengthBuckets) -> list[Rollout]:
        samples = self.settings.eval.samples if self.sampler.player.decoder.sampling else 1
        prompts_at_once = max(1, self.settings.eval.batch_size // samples)
        prompts_at_once = min(prompts_at_once, len(dataset))
        rollouts = []
        for index, records in enumerate(dataset.batches(prompts_at_once)):
            keys = row_keys(self.settings.seed, index * prompts_at_once, len(records), samples)
            rollouts.append(self.sampler.roll_out(models, records, buckets, keys=keys, capacity=prompts_at_once))
        return rollouts

    def _pack(self, rollout: Rollout, buckets: LengthBuckets) -> list[Batch]:
        examples = [episode_example(self.prompting, episode, advantages=0.0) for episode in rollout.episodes]
        return pack(examples, buckets.holding(examples))


def _predict_episodes(
    settings: TaskSettings,
    player: Player,
    model: Model,
    batches: Iterable[Sequence[Row]],
    columns: Columns,
    tally: Tally,
) -> Iterator[Prediction]:
    prompting = player.prompting
    room = prompting.prompt_room(player.decoder.max_new_tokens)
    start = 0
    for rows in batches:
        readers = prompting.readers(rows, columns, tally)
        prompts = []
        for row, reader, prompt in zip(rows, readers, prompting.prompts(readers, player.tools), strict=True):
            # Every row needs its prediction, so a long one is only counted or refused.
            keep_long_row(row, len(prompt.ids), room, settings.data, tally)
            ids = prompting.cut_prompt(prompt.ids, room)
            prompts.append(Prompt(ids, prompt.raw, row_for_rewards(settings, row, reader, columns)))
        capacity = capacity_for(len(rows), start, settings.eval.batch_size)
        for episode in player.play(model, prompts, row_keys(settings.seed, start, len(rows)), capacity):
            yield episode.described() | {"finish": finish_of(episode.ended)}
        start += len(rows)


def _predictor(settings: TaskSettings, player: Player) -> Predictor:
    if not settings.env.has_tools:
        return Completer(settings, player.prompting, player.decoder).as_predictor()

    def usage() -> str:
        return f"{player.prompting.usage()} It was trained with tools: pass the same functions as `tools`."

    forms = PROMPT_FORMS if settings.env.name is None else forms_for(settings, with_references=False)
    return Predictor(forms=forms, predict=partial(_predict_episodes, settings, player), usage=usage)


def _build(settings: TaskSettings, pretrained: Pretrained) -> Task:
    prompting = Prompting(settings.data, pretrained)
    player = player_for(settings.env, prompting, settings.decode)
    decoder = player.decoder
    load_toolbox = player.load_toolbox
    eval_player = replace(player_for(settings.env, prompting, settings.eval.decode), load_toolbox=load_toolbox)
    config = _method_config(settings, decoder)

    discriminator = Discriminator(prompting.example, decoder.max_new_tokens)

    @cache
    def load_rewards() -> list[Reward]:
        assert settings.train.precision is not None
        return build_rewards(
            settings.reward,
            max_new_tokens=decoder.max_new_tokens,
            precision=settings.train.precision,
            storage=settings.model.storage,
            discriminator=discriminator,
            toolbox=None if load_toolbox is None else load_toolbox(),
        )

    updates = PolicyUpdates(config, prompting)
    rounds = RewardRounds(settings, Sampler(player, load_rewards), updates, discriminator)

    reference_is_a_copy = not pretrained.is_own_reference
    objective = TaskObjective(
        rows_per_update=rounds.prompts_per_round,
        prepare=rounds.prepare,
        pack=updates.pack_longest,
        packed_lengths=updates.packed_lengths,
        trains_with_reference=reference_is_a_copy and bool(settings.policy.kl_weight),
        evaluates_with_reference=reference_is_a_copy,
        companions=_companions(settings),
        callbacks=[Symptoms(meant_to_end=_is_meant_to_end(settings, prompting))],
        decoded_rows=rounds.prompts_per_round * rounds.completions_per_prompt,
        reward_bytes=lambda: sum(reward.scorer.model_bytes for reward in load_rewards()),
    )
    evaluator = RewardEvaluator(
        settings=settings,
        prompting=prompting,
        sampler=Sampler(eval_player, load_rewards),
        temperature=config.sampling.temperature,
    )
    return Task(
        reader=PromptReader(settings, player, load_rewards),
        objective=objective,
        evaluate=evaluator,
        predictor=_predictor(settings, player),
    )


def _method_config(settings: TaskSettings, decoder: Decoder) -> MethodConfig:
    return MethodConfig(
        policy=settings.policy,
        ppo=settings.ppo,
        sampling=decoder.sampling or Sampling(),  # Prediction may decode greedily, though training may not.
        max_new_tokens=decoder.max_new_tokens,
        rollout_size=settings.train.batch_size,
    )


def _companions(settings: TaskSettings) -> dict[str, Companion]:
    table = discriminator_table(settings)
    if table is None:
        return {}
    return {DISCRIMINATOR: Companion(discriminator_of, table.learning_rate)}


def _is_meant_to_end(settings: TaskSettings, prompting: Prompting) -> bool:
    """Whether completions should stop by themselves. Those of a base model that continues a text need not."""
    answers_and_stops = prompting.tokenizer.template is not None or prompting.has_encoder
    return answers_and_stops or ReferenceUse.of(settings).is_needed


def _interpret(columns: Columns, settings: TaskSettings, pretrained: Pretrained) -> Columns:
    columns = interpret_prompts(columns, settings, pretrained)
    with_references = ReferenceUse.of(settings).is_needed
    if settings.env.name is not None:
        return beside_environment(columns, with_references)
    if with_references:
        columns = with_verdicts(columns)
    if not any(table.function or table.label_column for table in settings.reward):
        return columns
    # Rewards get the other columns, so only one that looks like a part of the prompt is worth a warning.
    for_rewards = [column for column in columns.unused if not is_part_of_prompt(column)]
    silenced = {column: None for column in for_rewards if column not in columns.advice}
    return replace(columns.with_advice(silenced), unused_go_to="rewards")


def _configure(settings: TaskSettings, pretrained: Pretrained, training_columns: TrainingColumns) -> Pretrained:
    sources = training_columns(forms_for(settings, ReferenceUse.of(settings).is_needed))
    return with_chat_noted(settings.data, pretrained, sources)


def _check_training(settings: TaskSettings, pretrained: Pretrained) -> None:
    decoder = Decoder.of(settings.decode, pretrained.tokenizer)
    if decoder.sampling is None:
        raise BurnishError(
            'Reward tuning learns from samples, so decode.strategy must be "sample". '
            "To evaluate greedily, set eval.decode.strategy."
        )
    for key, section in {"model.dropout": settings.model, "lora.dropout": settings.lora}.items():
        if section is not None and section.dropout:
            raise BurnishError(
                f"Reward tuning must score tokens under the distribution that sampled them, so {key} must be 0."
            )
    if settings.env.has_tools and ReferenceUse.of(settings).trains_on_tokens:
        raise BurnishError(
            "policy.mle_weight and a discriminator learn from a reference of one turn, which cannot stand for an "
            "episode with tools. Remove them, and teach whole conversations with task=text-generation first."
        )
    method = settings.policy.entry
    if method.check is not None:
        method.check(_method_config(settings, decoder))


def _is_chat(keys: Mapping[str, Any]) -> bool:
    """True with tools or an environment."""
    return "env.tools" in keys or "env.name" in keys


def _learning_rate(settings: TaskSettings) -> float:
    """The rate is constant and the gradient noisy, so LoRA gets half of its usual rise."""
    return 5e-5 if settings.lora is None else 2.5e-5


REWARD_TUNING = TaskKind(
    summary="Teach a model to write completions that score well.",
    metric="reward",
    head="generation",
    roles=("prompt",),
    required={
        "model.name": "distilbert/distilgpt2",
        "reward.0.classifier": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "reward.0.label": "POSITIVE",
    },
    keys=(*PROMPT_KEYS, "decode", "policy", "ppo", "reward", "env", "eval.decode", "eval.samples"),
    unused=KEYS_OF_AGENTS,
    defaults={
        "model.dropout": 0.0,
        "optimizer.schedule": "constant",
        "train.batch_size": 16,
        "decode.strategy": "sample",
        "eval.at_start": True,
        "data.chat": _is_chat,
    },
    learning_rate=_learning_rate,
    build=_build,
    interpret=_interpret,
    configure=_configure,
    check_training=_check_training,
)
