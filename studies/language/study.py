"""The runs of the two language-model studies. `texts` is the folder of the files that are named here."""

import json
from pathlib import Path

import torch
import transformers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
)

from cl_replay import BalancedReview, Concurrent, Finetune, Hybrid, Joint, ReplayLoop, Sequential
from cl_replay.integrations import train_tasks
from cl_replay.replay import TaskBalanced

DOMAINS = ["wikitext2_valid.txt", "python.txt", "debref_ja.txt", "shakespeare.txt", "debref_de.txt"]
PLANS = {
    "none": Finetune(),
    "concurrent": Concurrent(),
    "sequential": Sequential(),
    "hybrid": Hybrid(threshold=1.0, max_reviews=1),
    "balanced": BalancedReview(),
    "joint": Joint(),
}


def windows(tokens, length, count, part, seed):
    """Rows that do not overlap: from the first 80% of the tokens, the next 10% or the last 10%."""
    low, high = {"train": (0, 0.8), "validation": (0.8, 0.9), "test": (0.9, 1)}[part]
    own = torch.tensor(tokens[int(low * len(tokens)) : int(high * len(tokens))])
    rows = own[: len(own) // length * length].view(-1, length)
    assert len(rows) >= count, "the text is too short"
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed if part == "train" else 0))
    return [{"input_ids": row, "labels": row} for row in rows[order[:count]]]


def trainers(model, seed, folder, batch_size, lr, review_lr=None):
    def trainer(stage):
        arguments = TrainingArguments(
            folder / "trainer",
            learning_rate=review_lr if stage.is_review and review_lr else lr,
            per_device_train_batch_size=8 if stage.is_review else batch_size,
            per_device_eval_batch_size=32,
            num_train_epochs=1,
            warmup_steps=0.1,
            seed=seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        return Trainer(model, arguments, train_dataset=stage)

    transformers.logging.set_verbosity_error()
    return trainer


def domains(seed, folder, texts, plan, lr, review_rate=None, validation=0.0):
    """A transformer of bytes, from scratch, on five domains in the seed's order. `review_rate` scales `lr`."""
    split, order = "validation" if validation else "test", torch.randperm(len(DOMAINS)).tolist()
    tokens = [list(Path(texts, DOMAINS[number]).read_bytes()) for number in order]
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 96, "n_layer": 2, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False))
    share = None if plan in ("none", "joint") else 0.1
    train_tasks(
        trainers(model, seed, folder, 32, lr, review_rate and review_rate * lr),
        ReplayLoop(PLANS[plan], TaskBalanced(0 if plan == "none" else 800), seed=seed, memory_share=share),
        [windows(own, 64, 3200, "train", seed) for own in tokens],
        [windows(own, 64, 128, split, seed) for own in tokens],
        folder,
        evaluated_on=split,
    )


def german(seed, folder, texts, lr, share=0.0, memory="stored", validation=0.0):
    """distilgpt2 on German, beside stored Wikipedia or its `own` samples. The maths is never replayed."""
    name, split = "distilbert/distilgpt2", "validation" if validation else "test"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    trainer = trainers(model, seed, folder, 8, lr)
    questions = [json.loads(line)["question"] for line in Path(texts, "gsm8k_test.jsonl").read_text().splitlines()]
    files = (Path(texts, file).read_text() for file in ("debref_de.txt", "wikitext2_valid.txt"))
    deutsch, wikipedia, maths = tokenizer([*files, "\n".join(questions)])["input_ids"]

    def own_samples():
        start = torch.full((100, 1), tokenizer.bos_token_id)
        rows = model.eval().generate(start, do_sample=True, top_k=0, min_new_tokens=32, max_new_tokens=32)
        return [{"input_ids": row, "labels": row} for row in rows[:, 1:]]

    replay = ReplayLoop(Finetune(), TaskBalanced(0), seed=seed)
    if share:
        initial = own_samples if memory == "own" else windows(wikipedia, 32, 100, "train", seed)
        replay = ReplayLoop(Concurrent(), TaskBalanced(100), seed=seed, memory_share=share, initial_memory=initial)
    watch = {"wikipedia": windows(wikipedia, 32, 64, split, seed), "maths": windows(maths, 32, 64, split, seed)}
    sets = [windows(deutsch, 32, 300, "train", seed)], [windows(deutsch, 32, 64, split, seed)]
    train_tasks(trainer, replay, *sets, folder, watch, {"memory": memory}, split)
    (folder / "state.pt").unlink()  # It holds all of the weights.
