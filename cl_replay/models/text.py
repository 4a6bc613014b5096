"""Hugging Face's text encoders, each with its own tokenizer and pooling."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cl_replay.errors import UsageError, require
from cl_replay.models.backbones import Backbone, MissingWeights
from cl_replay.models.libraries.base import import_library, one_line, unused_parameters

PADDING = -1
"""Fills a row of tokens up. A tokenizer's own padding token could stand in a text."""
MOST_TOKENS = 512
"""By default, since every row is stored at this length."""
BLUEPRINT_VERSION = 1
POOLINGS = {"mean_tokens": "mean", "cls_token": "cls"}


class TextEncoder(Backbone):
    """For `data.text`.

    Args:
        name: A name or a folder that transformers loads.
        max_tokens: Longer texts are cut short. By default the model's own limit, up to 512.
        pooling: The mean over the tokens, or the first token. By default what a sentence-transformers model states.
    """

    is_pretrained = True

    def __init__(
        self,
        name: str = "sentence-transformers/all-MiniLM-L6-v2",
        max_tokens: int | None = None,
        pooling: Literal["mean", "cls"] | None = None,
    ) -> None:
        require(max_tokens is None or max_tokens > 2, f"backbone.max_tokens must be above 2, not {max_tokens}")
        self.name, self.max_tokens, self.pooling = name, max_tokens, pooling

    def tokenizer(self) -> dict[str, Any]:
        with self._loading() as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
            config, stated = transformers.AutoConfig.from_pretrained(self.name), self._json("sentence_bert_config")
            prompt = self._json("config_sentence_transformers").get("default_prompt_name")
        require(tokenizer.is_fast, f"{self.name} has no tokenizer that the library tokenizers can run")
        require(not prompt, f"{self.name} puts the prompt {prompt!r} before each text, which is not supported")
        limit = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", 2**20))
        require((self.max_tokens or 0) <= limit, f"backbone.max_tokens: {self.name} takes at most {limit:,}")
        length = self.max_tokens or min(stated.get("max_seq_length") or limit, limit, MOST_TOKENS)
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.enable_truncation(length, direction=tokenizer.truncation_side)
        described = json.loads(tokenizer.backend_tokenizer.to_str())
        if stated.get("do_lower_case"):
            steps = [{"type": "Lowercase"}, *filter(None, [described["normalizer"]])]
            described["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return described

    @torch.inference_mode(False)
    @torch.enable_grad()
    def build(self, shape: Sequence[int]) -> nn.Module:
        with self._loading() as transformers:
            pooling = self._pooling()
            network, report = transformers.AutoModel.from_pretrained(
                self.name, output_loading_info=True, dtype=torch.float32
            )
        is_encoder = network.main_input_name == "input_ids" and not network.config.is_encoder_decoder
        require(is_encoder, f"{self.name} is not a text encoder")
        module = PooledText(network, **pooling).eval()
        unused = unused_parameters(module, module(torch.zeros(1, 2, dtype=torch.long)))
        random = [key for key in report["missing_keys"] if f"network.{key}" not in unused]
        require(not random, f"the files of {self.name} lack weights that its features need, such as {random[:1]}")
        config = json.loads(network.config.to_json_string(False))
        return _described(module, {"version": BLUEPRINT_VERSION, "config": config, **pooling, "unused": unused})

    def build_for_checkpoint(self, shape: Sequence[int], blueprint: str | None = None) -> nn.Module:
        if type(self).build is not TextEncoder.build:
            return self.build(shape)
        transformers, saved = import_library("transformers", "huggingface"), json.loads(str(blueprint))
        require(saved["version"] <= BLUEPRINT_VERSION, "this checkpoint's backbone is from a later cl_replay")
        network = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**saved["config"]))
        return _described(PooledText(network, saved["pooling"], saved["normalizes"]), saved)

    def _pooling(self) -> dict[str, Any]:
        """As sentence-transformers would run the model."""
        paths = {each["type"].rpartition(".")[2]: each["path"] for each in self._json("modules")}
        others = paths.keys() - {"Transformer", "Pooling", "Normalize"}
        require(
            not others, f"{self.name} has the layers {sorted(others)} after its encoder, which are not supported"
        )
        stated = self._json(f"{paths['Pooling']}/config") if "Pooling" in paths else {}
        modes = [key.removeprefix("pooling_mode_") for key, is_on in stated.items() if "mode_" in key and is_on]
        own = "+".join(POOLINGS.get(mode, mode) for mode in modes) or stated.get("pooling_mode")
        require(
            (self.pooling or own) in POOLINGS.values(),
            f"{self.name} states {f'the pooling {own}' if own else 'no pooling'}: "
            "set model.backbone.pooling to mean or cls",
        )
        return {"pooling": self.pooling or own, "normalizes": "Normalize" in paths}

    def _json(self, stem: str) -> Any:
        """Empty if the model has no such file."""
        from transformers.utils import cached_file

        path = cached_file(self.name, f"{stem}.json", _raise_exceptions_for_missing_entries=False)
        return json.loads(Path(path).read_bytes()) if path else {}

    @contextmanager
    def _loading(self) -> Iterator[Any]:
        try:
            yield import_library("transformers", "huggingface")
        except UsageError:
            raise
        except Exception as error:  # A failed download has many classes.
            raise MissingWeights(f"cannot load the backbone {self.name}: {one_line(error)}") from error


class PooledText(nn.Module):
    blueprint: str

    def __init__(self, network: Any, pooling: str, normalizes: bool) -> None:
        super().__init__()
        self.network, self.pooling, self.normalizes = network, pooling, normalizes

    def forward(self, tokens: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():
            tokens = tokens[:, : max(1, int((tokens != PADDING).sum(1).max()))]
        mask = tokens != PADDING
        padded = tokens.masked_fill(~mask, getattr(self.network.config, "pad_token_id", None) or 0)
        states = self.network(input_ids=padded, attention_mask=mask.long()).last_hidden_state
        if self.pooling == "cls":
            features = states[:, 0]
        else:
            features = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)
        return nn.functional.normalize(features) if self.normalizes else features


def _described(module: PooledText, blueprint: dict[str, Any]) -> nn.Module:
    for name in blueprint["unused"]:  # DDP would wait for their gradients.
        module.get_parameter(name).requires_grad_(False)
    module.blueprint = json.dumps(blueprint)
    return module.train()
