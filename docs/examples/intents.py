"""Learn Banking77's intents in three tasks with LoRA: with no replay, with replay, and with distillation.

Run it as `python intents.py FOLDER`, where FOLDER has the data set's train.csv and test.csv.
"""

import argparse
import csv
import random
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

from cl_replay import Concurrent, Finetune, ReplayLoop
from cl_replay.integrations import train_tasks
from cl_replay.replay import Distillation, TaskBalanced

TASKS, INTENTS_IN_A_TASK, TEXTS_OF_AN_INTENT = 3, 5, 35
METHODS = {
    "no replay": (Finetune(), TaskBalanced(0), None),
    "replay": (Concurrent(), TaskBalanced(100), None),
    "distillation": (Finetune(), TaskBalanced(0), Distillation()),
}


def read_tasks(file, tokenizer, seed):
    """The seed chooses the intents. All tasks number them alike, since they share the head."""
    with file.open(encoding="utf-8", newline="") as lines:
        rows = list(csv.DictReader(lines))
    intents = random.Random(seed).sample(sorted({row["category"] for row in rows}), TASKS * INTENTS_IN_A_TASK)
    tasks = [[] for _ in range(TASKS)]
    for label, intent in enumerate(intents):
        texts = [row["text"] for row in rows if row["category"] == intent][:TEXTS_OF_AN_INTENT]
        tasks[label // INTENTS_IN_A_TASK] += [{**tokenizer(text), "labels": label} for text in texts]
    return tasks


def accuracy(answers):
    return {"accuracy": (answers.predictions.argmax(1) == answers.label_ids).mean()}


def run(data, encoder, method, seed, folder):
    set_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(encoder)
    model = AutoModelForSequenceClassification.from_pretrained(encoder, num_labels=TASKS * INTENTS_IN_A_TASK)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"]))
    args = TrainingArguments(
        folder, learning_rate=0.005, per_device_train_batch_size=16, save_strategy="no", report_to="none", seed=seed
    )

    def trainer(stage):
        return Trainer(model, args, train_dataset=stage, processing_class=tokenizer, compute_metrics=accuracy)

    strategy, buffer, objective = METHODS[method]
    train_sets, test_sets = (read_tasks(Path(data, name), tokenizer, seed) for name in ("train.csv", "test.csv"))
    replay = ReplayLoop(strategy, buffer, seed=seed)
    return train_tasks(trainer, replay, train_sets, test_sets, folder, measure="accuracy", objective=objective)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    for seed in given.seeds:
        for method in METHODS:
            card = run(
                given.data, given.encoder, method, seed, f"runs/intents/{method.replace(' ', '-')}-seed{seed}"
            )
            print(f"{method}, seed {seed}: ACC {card.metrics()['acc']:.3f}")
