"""Replay around Hugging Face's Trainer."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from support import Killed, code_blocks, results, same_weights
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cross_entropy
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    DataCollatorForLanguageModeling,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from cl_replay import BalancedReview, Concurrent, Finetune, Hybrid, Joint, ReplayLoop, Sequential
from cl_replay.errors import UsageError
from cl_replay.experiments.runs import find_runs
from cl_replay.integrations import train_tasks
from cl_replay.replay import EWC, Distillation, TaskBalanced, WeightAverage

WORDS = Tokenizer(models.WordLevel({f"w{number}": number for number in range(40)}, "w1"))
WORDS.pre_tokenizer = pre_tokenizers.Whitespace()
TOKENIZER = PreTrainedTokenizerFast(tokenizer_object=WORDS, pad_token="w0", eos_token="w1")
COLLATOR = DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
OPTIONS = {"learning_rate": 0.01, "num_train_epochs": 2, "per_device_train_batch_size": 4, "seed": 0}
OPTIONS |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
SAVING = {"save_strategy": "steps", "save_steps": 2}


def tiny_gpt(seed=0):
    torch.manual_seed(seed)
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=40, n_positions=40, n_embd=8, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=1)
    )


def tasks(count, kind=list):
    """Rows of unequal length. Each task has ten words of its own."""
    rng = torch.Generator().manual_seed(0)
    rows = [
        [
            {"input_ids": (2 + 10 * task + torch.randint(10, (4 + n % 5,), generator=rng)).tolist()}
            for n in range(12)
        ]
        for task in range(count)
    ]
    return [kind(own) for own in rows]


def trainers(model, callbacks=(), **options):
    arguments = {"data_collator": COLLATOR, "callbacks": list(callbacks)}
    return lambda stage: Trainer(
        model, TrainingArguments("out", **OPTIONS | options), train_dataset=stage, **arguments
    )


def loop(strategy, **settings):
    return ReplayLoop(strategy, TaskBalanced(12), seed=0, **settings)


def with_lora(model):
    return get_peft_model(
        model, LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    )


@torch.no_grad()
def nats_a_token(model, rows):
    """By hand, one row at a time."""
    tokens = [torch.tensor(row["input_ids"]) for row in rows]
    return float(
        torch.cat(
            [cross_entropy(model.eval()(x[None]).logits[0, :-1], x[1:], reduction="none") for x in tokens]
        ).mean()
    )


@pytest.mark.parametrize(
    ("kind", "adapt", "bf16"),
    [
        (list, with_lora, True),
        (list, with_lora, False),
        (Dataset.from_list, None, True),
        (Dataset.from_list, None, False),
    ],
)
def test_one_task_with_no_replay_is_the_plain_trainer(kind, adapt, bf16):
    [data], (ours, plain) = tasks(1, kind), (adapt(tiny_gpt()) if adapt else tiny_gpt() for _ in range(2))
    before = nats_a_token(plain, data)
    card = train_tasks(trainers(ours, bf16=bf16), loop(Finetune()), [data], [data], "run")
    trainers(plain, bf16=bf16)(data).train()
    assert same_weights(ours, plain) and results("run")["untrained"] == [pytest.approx(before)]
    assert card.matrix == [[pytest.approx(nats_a_token(ours, data))]] and card.matrix[0][0] < before


def test_measuring_sees_every_token_whatever_the_trainers_options():
    sets, model = tasks(2), tiny_gpt()
    options = {
        "dataloader_drop_last": True,
        "per_device_eval_batch_size": 5,
        "label_smoothing_factor": 0.3,
        "bf16_full_eval": True,
    }
    card = train_tasks(trainers(model, **options), loop(Concurrent()), sets, sets)
    assert (
        card.matrix[-1] == pytest.approx([nats_a_token(model, data) for data in sets])
        and model.dtype == torch.float32
    )


def test_each_stage_has_its_own_folder_seed_and_precision():
    model, seen = tiny_gpt(), []

    class Note(TrainerCallback):
        def on_train_begin(self, args, *_, **__):
            seen.append([args.output_dir, args.seed])

    def note_precision(layer, x, y):
        if layer.training:
            seen[-1][2:] = [y.dtype]

    model.lm_head.register_forward_hook(note_precision)
    replay = ReplayLoop(Sequential(), TaskBalanced(4), seed=7)
    train_tasks(
        lambda stage: trainers(model, [Note()], seed=42, bf16=not stage.is_review)(stage),
        replay,
        tasks(2),
        tasks(2),
    )
    folders, seeds, precisions = zip(*seen, strict=True)
    assert len(set(folders)) == len(set(seeds)) == 3 and seeds[0] == 7
    assert precisions == (torch.bfloat16, torch.bfloat16, torch.float32)


def run_with(sets, tests, folder, **options):
    methods = {"objective": [Distillation(), EWC(10)], "update": WeightAverage(0.5)}
    card = train_tasks(trainers(model := tiny_gpt(), **options), loop(Concurrent()), sets, tests, folder, **methods)
    return model, card


def test_a_further_task_needs_no_old_training_data_and_a_folder_takes_no_other_change():
    sets = tasks(3)
    run_with(sets[:2], sets[:2], "run")
    corrected = [*sets[0][:7], sets[1][0], *sets[0][8:]]
    with pytest.raises(UsageError, match=r"train_sets\[0\]"):
        run_with([corrected, sets[1]], sets[:2], "run")
    with pytest.raises(UsageError, match="dataloader_drop_last"):
        run_with(sets[:2], sets[:2], "run", dataloader_drop_last=True)
    (later, card), (at_once, expected) = run_with([None, None, sets[2]], sets, "run"), run_with(sets, sets, "whole")
    assert same_weights(later, at_once) and card.matrix[2] == expected.matrix[2] and card.matrix[0][2] is None
    assert card.metrics()["forgetting"] == expected.metrics()["forgetting"] and results("run")["complete"]
    assert card.matrix[2][0] == pytest.approx(nats_a_token(later, sets[0])), (
        "the model ends with the measured average"
    )


def test_a_folder_takes_no_model_with_other_options_in_its_layers():
    sets, other = tasks(2), tiny_gpt()
    train_tasks(trainers(tiny_gpt()), loop(Finetune()), sets[:1], sets[:1], "run")
    other.transformer.drop.p = 0.5
    with pytest.raises(UsageError, match="layers"):
        train_tasks(trainers(other), loop(Finetune()), sets, sets, "run")


def test_a_report_tells_apart_runs_of_which_only_one_has_a_setting():
    sets = tasks(1)
    for folder, options in {"plain": {}, "decayed": {"weight_decay": 0.1}}.items():
        train_tasks(trainers(tiny_gpt(), **options), loop(Finetune()), sets, sets, f"runs/{folder}")
    names = {record.variant for record in find_runs([Path("runs")]).records}
    assert names == {"Finetune", "Finetune, own.learning.weight_decay=0.1"}


@pytest.mark.parametrize("objective", [Distillation(30), EWC(3000)])
def test_a_penalty_preserves_with_no_stored_row_and_is_the_same_under_accumulation(objective):
    sets = [[{"input_ids": row["input_ids"][:4]} for row in own] for own in tasks(2)]

    def run(objective, size=4):
        model, options = tiny_gpt(), {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size}
        for layer in model.modules():
            layer.p = 0.0
        card = train_tasks(
            trainers(model, **options, optim="sgd", learning_rate=0.3),
            loop(Finetune()),
            sets,
            sets,
            objective=objective,
        )
        return card.metrics()["forgetting"]

    assert run(objective) == pytest.approx(run(objective, 2), abs=1e-4) and run(objective) < run(None) / 2


def test_accuracy_is_measured_beside_the_loss_and_sets_must_number_their_classes_alike():
    def month(*names):
        return Dataset.from_list(
            [{"input_ids": [2 + ord(x) % 9] * 3, "label": x} for x in names * 5]
        ).class_encode_column("label")

    def accuracy(answers):
        return {"accuracy": (answers.predictions.argmax(1) == answers.label_ids).mean()}

    sizes = {
        "vocab_size": 12,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    model = BertForSequenceClassification(BertConfig(**sizes, num_labels=3))
    args = TrainingArguments("out", **OPTIONS, dataloader_drop_last=True)

    def trainer(stage):
        return Trainer(model, args, train_dataset=stage, compute_metrics=accuracy)

    with pytest.raises(UsageError, match="ClassLabel"):
        train_tasks(trainer, loop(Concurrent()), *[[month("b", "c"), month("a", "b", "c")]] * 2)
    sets = [month("a", "b"), month("a", "b", "c")]
    train_tasks(
        trainer,
        loop(Concurrent()),
        sets,
        sets,
        "run",
        {"old": sets[0]},
        measure=["accuracy", "loss"],
        objective=Distillation(),
    )
    found, (x, y) = results("run"), (torch.tensor(sets[1][:][name]) for name in ("input_ids", "label"))
    logits = model.eval()(x).logits.detach()
    assert found["matrix"][1][1] == pytest.approx(float((logits.argmax(1) == y).double().mean()))
    assert found["matrix_loss"][1][1] == pytest.approx(float(cross_entropy(logits, y)))
    assert (
        found["loss"] == pytest.approx(sum(found["matrix_loss"][1]) / 2)
        and found["loss_old"] == found["matrix_loss"][1][0]
    )


def test_the_pages_lines_add_replay():
    setup, how_to, sampling = code_blocks("language.md", "python")
    assert len(list(filter(None, how_to.splitlines()))) <= 10
    exec(setup + how_to.replace("runs/replay", "as-written"), {})
    assert results("as-written")["complete"]
    sets = tasks(2, Dataset.from_list)
    script = {"Trainer": Trainer, "args": TrainingArguments("out", **OPTIONS), "collator": COLLATOR, "torch": torch}
    exec(how_to, script := script | {"model": tiny_gpt(), "train_sets": sets, "test_sets": sets})
    assert results("runs/replay")["samples_trained"] == 2 * (12 + 13) and results("runs/replay")["complete"]
    exec(sampling, script)
    train_tasks(script["trainer"], script["replay"], sets[:1], sets[:1], "own", watch={"other": sets[1]})
    found = results("own")
    assert found["memory"] == [100, 12] and found["samples_trained"] == 2 * 16
    assert found["loss_other_change"] == found["watched"]["other"][1] - found["watched"]["other"][0] != 0


@pytest.mark.parametrize(
    ("strategy", "kind"),
    [
        (Concurrent(), Dataset.from_list),
        (Sequential(), list),
        (Hybrid(threshold=1.0, max_reviews=1), Dataset.from_list),
    ],
)
def test_every_plan_replays_its_share_with_fresh_draws(strategy, kind):
    sets, seen, model = tasks(3, kind), [], tiny_gpt()

    def note(_, args, inputs):
        seen.extend(tuple(row[row > 0].tolist()) for row in inputs["input_ids"] if model.training)

    model.register_forward_pre_hook(note, with_kwargs=True)
    train_tasks(trainers(model, num_train_epochs=3), loop(strategy, memory_share=0.25), sets, sets)
    by_task = Counter((row[0] - 2) // 10 for row in seen)
    # Task 1 replays 4 of task 0's 12 rows an epoch, each once; task 2 replays 4 of both old tasks' 12.
    assert by_task == {0: 36 + 12 + 6, 1: 36 + 6, 2: 36}
    assert len({row for row in seen[36:84] if row[0] < 12}) == 12


def test_the_hybrid_compares_the_gradients_of_the_trainers_loss():
    sets, model = [own[:4] for own in tasks(2)], tiny_gpt()
    train_tasks(trainers(model, learning_rate=0.0), loop(Hybrid()), sets, sets, "run")
    shared = [each for name, each in model.eval().named_parameters() if "wte" not in name]
    old, new = (
        torch.cat([x.flatten() for x in torch.autograd.grad(model(**COLLATOR(own)).loss, shared)]) for own in sets
    )
    assert results("run")["plans"][1]["scores"]["GradientCosine"]["0"] == pytest.approx(
        float(torch.cosine_similarity(old, new, 0)), abs=1e-5
    )


@pytest.mark.parametrize(
    ("steps", "saving"),
    [
        (16, {}),
        (16, SAVING),
        pytest.param(16, SAVING | {"save_only_model": True}, marks=pytest.mark.slow),
        pytest.param(14, SAVING | {"save_total_limit": 1}, marks=pytest.mark.slow),
        pytest.param(29, {}, marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_ends_as_the_unbroken_one(steps, saving):
    sets, taken = tasks(3), []

    class Kill(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            taken.append(1)
            if len(taken) == steps:
                raise Killed

    def run(folder, *callbacks, **options):
        replay = loop(
            BalancedReview(),
            memory_share=0.4,
            initial_memory=lambda: [{"input_ids": torch.randint(32, 40, (5,)).tolist()} for _ in range(6)],
        )
        train_tasks(
            trainers(model := tiny_gpt(), callbacks, **saving, **options),
            replay,
            sets,
            sets,
            folder,
            {"w": sets[0]},
        )
        return model, {key: x for key, x in results(folder).items() if key != "train_seconds"}

    with pytest.raises(Killed):
        run("broken", Kill())
    assert 0 < len(results("broken")["matrix"]) < 3
    with pytest.raises(UsageError, match=r"learning_rate is 0\.01, not 0\.1"):
        run("broken", learning_rate=0.1)
    (resumed, found), (whole, expected), (again, _) = run("broken", Kill()), run("whole"), run("broken", Kill())
    assert found == expected and same_weights(resumed, whole) and same_weights(again, whole)


def test_joint_training_has_no_figures_for_the_tasks_that_it_put_off():
    card = train_tasks(trainers(tiny_gpt()), loop(Joint()), tasks(2), tasks(2))
    assert (
        card.matrix[0] == [None, None]
        and card.metrics()["forgetting"] is None
        and card.facts["samples_trained"] == 48
    )


def test_sft_trainer_with_lora():
    pytest.importorskip("trl", minversion="1")  # The lowest transformers allows only an earlier one.
    from trl import SFTConfig, SFTTrainer

    sets = [Dataset.from_list([{"text": TOKENIZER.decode(row["input_ids"])} for row in own]) for own in tasks(3)]
    lora = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model, options = (
        get_peft_model(tiny_gpt(), lora),
        OPTIONS | {"bf16": False, "gradient_checkpointing": False, "loss_type": "nll"},
    )

    def trainer(stage, model=model, **more):
        return SFTTrainer(
            model, SFTConfig("out", **options), train_dataset=stage, processing_class=TOKENIZER, **more
        )

    card = train_tasks(trainer, loop(Hybrid(threshold=1.0, max_reviews=1), memory_share=0.25), sets, sets, "run")
    assert (
        card.facts["samples_trained"] == 2 * (12 + 16 + 16) and card.matrix[0][0] < results("run")["untrained"][0]
    )
    assert all("lora" in name for name in torch.load("run/state.pt")["weights"])
    for other, message in (
        (get_peft_model(tiny_gpt(1), lora), "frozen weights"),
        (get_peft_model(tiny_gpt(), replace(lora, lora_alpha=64)), "lora_alpha"),
    ):
        with pytest.raises(UsageError, match=message):
            train_tasks(partial(trainer, model=other), loop(Concurrent()), sets, sets, "run")
    with pytest.raises(UsageError, match="as train_dataset"):
        train_tasks(lambda _: trainer(sets[0]), loop(Concurrent()), sets, sets)
    base = tiny_gpt()
    with pytest.raises(UsageError, match="get_peft_model"):
        train_tasks(lambda stage: trainer(stage, base, peft_config=lora), loop(Concurrent()), sets, sets)


def test_a_trainer_that_would_not_learn_from_the_stage_is_refused():
    sets, make = tasks(2), trainers(tiny_gpt())
    for trainer, message in (
        (lambda _: make(sets[0]), "as train_dataset"),
        (lambda x: trainers(tiny_gpt())(x), "same model"),
    ):
        with pytest.raises(UsageError, match=message):
            train_tasks(trainer, loop(Concurrent()), sets, sets, "run")
    assert not Path("run").exists()
