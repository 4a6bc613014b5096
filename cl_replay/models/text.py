"""Hugging Face's text encoders, each with its own tokenizer and pooling."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from cl_replay.errors import require
from cl_replay.models.libraries.base import (
    Blueprint,
    LibraryBackbone,
    failing_as,
    import_library,
    unused_parameters,
)
from cl_replay.models.libraries.from_transformers import describe_model, from_pretrained, rebuild_model
from cl_replay.settings.type_checks import Range

PADDING = -1
"""Pads a row of tokens. The tokenizer's own padding token would not do, because a text could contain it."""
MOST_TOKENS = 512
"""The default limit on a text's tokens. It is this low because every row is stored at the full length."""
POOLINGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}
FOLLOWED = {"max_seq_length", "max_length", "model_max_length", "do_lower_case", "truncation", "padding"}
"""The settings of a sentence-transformers model that `tokenizer` follows."""
HARMLESS = {"transformer_task", "modality_config", "module_output_name", "unpad_inputs"}
"""The settings that do not change a text's features. A model with a setting in neither set is refused."""


class TextEncoder(LibraryBackbone):
    """A pretrained Hugging Face encoder with its tokenizer, for a table's column of texts, `data.text`.

    A sentence-transformers model is run with its own pooling, normalisation and `truncate_dim`. It is refused if it
    has further layers, a default prompt, or tokenizer settings other than length and case.

    Args:
        name: The model's name on the Hugging Face Hub, or its folder.
        max_tokens: Longer texts are cut to this many tokens. By default it is the model's own limit, up to 512.
        pooling: How the tokens' states become one feature vector: their `mean`, or the first token's state, `cls`.
            A sentence-transformers model states its own. For any other model it must be set.

    Example:
        ```python
        from cl_replay.models import TextEncoder
        from cl_replay.training import Classifier

        model = Classifier(backbone=TextEncoder(max_tokens=64), freeze_backbone=True)
        ```
    """

    blueprint_version = 1

    def __init__(
        self,
        name: str = "sentence-transformers/all-MiniLM-L6-v2",
        max_tokens: Annotated[int | None, Range(above=2)] = None,
        pooling: Literal["mean", "cls"] | None = None,
    ) -> None:
        self.name, self.max_tokens, self.pooling = name, max_tokens, pooling

    def tokenizer(self) -> dict[str, Any]:
        """Returns the model's tokenizer with its length limit, in the JSON form of the library `tokenizers`."""
        with failing_as(f"cannot load the backbone {self.name}"):
            transformers = import_library("transformers")
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
            config, stated = transformers.AutoConfig.from_pretrained(self.name), self._tokenizer_settings()
            require(tokenizer.is_fast, "it has no tokenizer that the library tokenizers can run")
        own = stated.get("max_length") or stated.get("model_max_length") or stated.get("max_seq_length")
        limit = min(max(own or 0, tokenizer.model_max_length), getattr(config, "max_position_embeddings", 2**20))
        require((self.max_tokens or 0) <= limit, f"backbone.max_tokens: {self.name} takes at most {limit:,}")
        backend = tokenizer.backend_tokenizer
        backend.no_padding()
        length = self.max_tokens or min(own or limit, limit, MOST_TOKENS)
        backend.enable_truncation(length, direction=tokenizer.truncation_side)
        described = json.loads(backend.to_str())
        if stated.get("do_lower_case"):
            steps = [{"type": "Lowercase"}, *filter(None, [described["normalizer"]])]
            described["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return described

    def load(self, shape: Sequence[int]) -> tuple[nn.Module, Blueprint]:
        pooling = self._pooling()
        network, missing = from_pretrained("AutoModel", self.name)
        is_encoder = network.main_input_name == "input_ids" and not network.config.is_encoder_decoder
        require(is_encoder, "it is not a text encoder")
        module = PooledText(network, **pooling).eval()
        unused = unused_parameters(module, module(torch.tensor([[0, 0]])))
        random = [key for key in missing if f"network.{key}" not in unused]
        require(not random, f"its files lack weights that its features need, such as {random[:1]}")
        return module, {**describe_model(network), **pooling, "unused": unused}

    def rebuild(self, shape: Sequence[int], blueprint: Blueprint) -> nn.Module:
        network = rebuild_model(blueprint)
        return PooledText(network, blueprint["pooling"], blueprint["normalizes"], blueprint.get("width"))

    def _tokenizer_settings(self) -> dict[str, Any]:
        """Returns a sentence-transformers model's tokenizer settings, wherever it keeps them."""
        stated = self._json("sentence_bert_config")
        stated |= stated.pop("processing_kwargs", {})
        for group in ("tokenizer_args", "processor_kwargs", "text", "common"):
            stated |= stated.pop(group, {})
        others = sorted(stated.keys() - FOLLOWED - HARMLESS)
        require(not others, f"its sentence_bert_config.json sets {others}, which is not supported")
        return stated

    def _pooling(self) -> dict[str, Any]:
        """Returns the arguments with which `PooledText` does what sentence-transformers would do."""
        paths = {each["type"].rpartition(".")[2]: each["path"] for each in self._json("modules")}
        others = sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"})
        require(not others, f"it has the layers {others} after its encoder, which are not supported")
        whole = self._json("config_sentence_transformers")
        require(not whole.get("default_prompt_name"), "it puts a prompt before each text, which is not supported")
        stated = self._json(f"{paths['Pooling']}/config") if "Pooling" in paths else {}
        modes = [POOLINGS.get(key, key) for key, is_on in stated.items() if "mode_" in key and is_on]
        pooling = self.pooling or "+".join(modes) or stated.get("pooling_mode")
        require(
            pooling in POOLINGS.values(),
            f"it states {pooling or 'no pooling'}: set model.backbone.pooling to mean or cls",
        )
        return {"pooling": pooling, "normalizes": "Normalize" in paths, "width": whole.get("truncate_dim")}

    def _json(self, stem: str) -> Any:
        """Reads one of the model's JSON files. The result is empty if there is no such file."""
        find = import_library("transformers.utils").cached_file
        path = find(self.name, f"{stem}.json", _raise_exceptions_for_missing_entries=False)
        return json.loads(Path(path).read_bytes()) if path else {}


class PooledText(nn.Module):
    """Pools the tokens' states, normalises the result if `normalizes`, and keeps the first `width` features."""

    def __init__(self, network: Any, pooling: str, normalizes: bool, width: int | None) -> None:
        super().__init__()
        self.network, self.pooling, self.normalizes, self.width = network, pooling, normalizes, width

    def forward(self, tokens: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():
            tokens = tokens[:, : max(1, int((tokens != PADDING).sum(1).max()))]
        mask = tokens != PADDING
        padded = tokens.where(mask, getattr(self.network.config, "pad_token_id", None) or 0)
        states = self.network(input_ids=padded, attention_mask=mask.long()).last_hidden_state
        if self.pooling == "cls":
            features = states[:, 0]
        else:
            features = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)
        return (nn.functional.normalize(features) if self.normalizes else features)[:, : self.width]
