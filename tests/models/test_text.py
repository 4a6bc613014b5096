"""Texts through a Hugging Face encoder."""

import json
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import cli, code_blocks, fit, read_rows, refused, results, tiny_model, write_rows

from cl_replay import Finetune
from cl_replay.data import TaskStream
from cl_replay.errors import UsageError
from cl_replay.models import TextEncoder

WORDS = ["card", "lost", "rate", "euro", "top", "up", "my", "the"]
TEXTS = ["My card", "", "the euro rate, my [PAD] lost card", "top up " * 20]


def save_encoder(folder, pooling="mean_tokens", layers=("Transformer", "Pooling", "Normalize"), **more):
    from transformers import BertConfig, BertModel, BertTokenizerFast

    Path(folder, "1_Pooling").mkdir(parents=True)
    Path(folder, "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
    BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=13, initializer_range=0.5, **sizes)).save_pretrained(folder)
    files = {
        "modules": [
            {"type": f"sentence_transformers.models.{x}", "path": f"{n}_{x}"} for n, x in enumerate(layers)
        ],
        "1_Pooling/config": {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True},
        "sentence_bert_config": {"max_seq_length": 12},
        **more,
    }
    for stem, content in files.items():
        Path(folder, f"{stem}.json").write_text(json.dumps(content))
    return folder


def tickets(path, topics=(0, 1)):
    rng = np.random.default_rng(0)
    rows = [
        {
            "message": " ".join([*rng.choice(WORDS[2 * n : 2 * n + 2], 3), *rng.choice(WORDS[6:], 2)]),
            "topic": WORDS[2 * n],
        }
        for n in topics * 15
    ]
    return write_rows(path, [*rows, {"message": "card " * 30, "topic": "card"}])


def features(backbone):
    for split in ("train", "test"):
        write_rows(f"rows/{split}.csv", [{"text": text, "label": n % 2} for n, text in enumerate(TEXTS)])
    stream = TaskStream("rows", label="label", text="text")
    model = fit(tiny_model(Finetune(), backbone=backbone, freeze_backbone=True), stream).eval()
    return model.network.features(stream.train.x).detach(), stream


@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token"])
def test_features_are_the_models_own_for_each_text_alone(pooling):
    from transformers import AutoModel, AutoTokenizer

    found, stream = features(TextEncoder(save_encoder("encoder", pooling)))
    tokenizer, network = AutoTokenizer.from_pretrained("encoder"), AutoModel.from_pretrained("encoder")
    for text, own in zip(TEXTS, found, strict=True):
        states = network(**tokenizer(text, truncation=True, max_length=12, return_tensors="pt"))[0][0]
        expected = states.mean(0) if pooling == "mean_tokens" else states[0]
        assert torch.allclose(own, expected / expected.norm(), atol=1e-5)
    assert "2 of 8 texts were cut short, to 12 tokens." in stream.warnings()
    with pytest.raises(UsageError, match="tokens of another backbone"):
        fit(tiny_model(backbone=TextEncoder("encoder", 5)), stream)


@pytest.mark.parametrize(
    "stated",
    [
        {"processing_kwargs": {"text": {"max_length": 8, "truncation": True}}, "max_seq_length": 12},
        {"processing_kwargs": {"common": {"max_length": 8}}},
        {"tokenizer_args": {"model_max_length": 8}},
    ],
)
def test_a_sentence_models_own_length_holds_wherever_it_is_stated(stated):
    tokenizer = TextEncoder(save_encoder("encoder", sentence_bert_config=stated)).tokenizer()
    assert tokenizer["truncation"]["max_length"] == 8


def test_a_sentence_models_other_settings_are_not_ignored():
    stated = {"processing_kwargs": {"text": {"add_special_tokens": False}}}
    backbone = TextEncoder(
        save_encoder("encoder", sentence_bert_config=stated, config_sentence_transformers={"truncate_dim": 5})
    )
    with pytest.raises(UsageError, match="add_special_tokens"):
        backbone.tokenizer()
    short, tokens = backbone.build([3]).eval(), torch.tensor([[2, 5, 3]])
    whole = short.network(tokens).last_hidden_state.mean(1)
    assert torch.allclose(short(tokens), (whole / whole.norm())[:, :5], atol=1e-6)
    assert backbone.build_for_checkpoint([3], short.blueprint)(tokens).shape == (1, 5)


@pytest.mark.real_weights
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_features_are_those_of_sentence_transformers(name):
    from sentence_transformers import SentenceTransformer

    assert features(TextEncoder(name))[0].numpy() == pytest.approx(
        SentenceTransformer(name).encode(TEXTS), abs=1e-5
    )


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"layers": ()}, "no pooling"),
        ({"pooling": "max_tokens"}, r"max_tokens.*backbone\.pooling"),
        ({"layers": ("Transformer", "Pooling", "Dense")}, "Dense"),
        ({"config_sentence_transformers": {"default_prompt_name": "query"}}, "prompt"),
    ],
)
def test_a_pooling_is_never_guessed(saved, message):
    with pytest.raises(UsageError, match=message):
        TextEncoder(save_encoder("encoder", **saved)).build([12])


@pytest.mark.parametrize("preset", ["text", "text-finetune"])
def test_a_text_model_extends_predicts_and_exports_from_its_checkpoint_alone(preset, capsys):
    tickets("tickets.csv")
    flags = [f"--model.backbone.name={save_encoder('./encoder')}"]
    flags += ["--model.readout.random_features=200"] if preset == "text" else ["--model.learning.lr=0.3"]
    cli(*shlex.split(code_blocks("tables.md", "sh")[-1].replace("config text", f"config {preset}"))[1:], *flags)
    assert results("runs/tickets")["memory"] == [0 if preset == "text" else 20]
    assert "data.text" in refused(capsys, "fit", f"--config={preset}", *flags)
    shutil.rmtree("encoder")
    cli("fit", "--extend=runs/tickets", f"--data.source={tickets('more.csv', (0, 2))}", "--run_dir=more")
    assert None not in results("more")["matrix"][-1]
    cli("predict", "--ckpt_path=more/last.ckpt", "--input=more.csv", "--output=answers.csv")
    if preset == "text":
        cli("export", "--ckpt_path=more/last.ckpt")
        rows, inputs = read_rows("answers.csv"), runpy.run_path("model_inputs.py")
        model, texts = torch.export.load("model.pt2").module(), [row["message"] for row in rows]
        one_by_one = [inputs["answers"](model(torch.from_numpy(inputs["encode"]([text]))))[0] for text in texts]
        for served in (one_by_one, inputs["answers"](model(torch.from_numpy(inputs["encode"](texts))))):
            assert served == [
                (row["prediction"], pytest.approx(float(row["probability"]), abs=1e-4)) for row in rows
            ]
