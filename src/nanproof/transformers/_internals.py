"""Every use of transformers' private API, and the checks that it is safe to use."""

import re
import sys
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.generation import utils as generation_utils
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

_OLDEST_VERSION = (5, 27)
_FIRST_UNSUPPORTED_VERSION = (6, 0)
_PRIVATE_METHODS = ("_prefill", "_update_model_kwargs_for_generation")


def check_version() -> None:
    """Raise unless the installed transformers has the internals that `Stepper` relies on."""
    # transformers swaps its entry in sys.modules while it loads lazily.
    version = sys.modules["transformers"].__version__
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if not _OLDEST_VERSION <= release < _FIRST_UNSUPPORTED_VERSION:
        raise RuntimeError(
            f"nanproof.transformers needs transformers version >=5.27,<6, found {version}"
        )
    for name in _PRIVATE_METHODS:
        if not hasattr(GenerationMixin, name):
            raise RuntimeError(
                f"nanproof.transformers does not support transformers version {version}, "
                f"which lacks GenerationMixin.{name}; install transformers 5.27"
            )


def check_model(model: Any, synced_gpus: bool | None) -> None:
    """Raise if the model needs more from its decoding loop than `Stepper` does."""
    if getattr(type(model), "_sample", None) is not getattr(GenerationMixin, "_sample", None):
        raise ValueError(
            f"nanproof.transformers.generate does not support {type(model).__name__}, "
            "which has a decoding loop of its own"
        )
    if synced_gpus is False or not torch.distributed.is_available():
        return
    sharded = synced_gpus or is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model)
    if sharded and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        raise ValueError(
            "nanproof.transformers.generate does not support synced_gpus (FSDP, ZeRO-3); "
            "generate with a model that one process holds whole"
        )


class Stepper:
    """Runs the model one token at a time, and keeps its cache and masks in step."""

    def __init__(self, model: Any, config: Any, model_kwargs: dict[str, Any]) -> None:
        self._model = model
        self._config = config
        self._kwargs = model_kwargs
        self._started = False

    @property
    def encoder_outputs(self) -> Any:
        return self._kwargs.get("encoder_outputs")

    @property
    def cache(self) -> Any:
        return self._kwargs.get(self._cache_name())

    def _cache_name(self) -> str:
        names = generation_utils.ALL_CACHE_NAMES
        return next((name for name in names if name in self._kwargs), "cache")

    def step(self, tokens: Any) -> Any:
        """Return the model's outputs for rows that are one token longer than at the last call."""
        model = self._model
        if self._started:
            new_tokens = 1 if self._kwargs["use_cache"] else None
            inputs = model.prepare_inputs_for_generation(
                tokens, next_sequence_length=new_tokens, **self._kwargs
            )
            outputs = model(**inputs, return_dict=True)
        else:
            outputs = model._prefill(tokens, self._config, self._kwargs)
            self._started = True
        self._kwargs = model._update_model_kwargs_for_generation(
            outputs, self._kwargs, is_encoder_decoder=model.config.is_encoder_decoder
        )
        return outputs

    def reorder(self, parents: Any) -> None:
        """Make row ``i`` of the cache continue row ``parents[i]``."""
        cache = self.cache
        if cache is None:
            return
        if hasattr(self._model, "_reorder_cache"):
            self._kwargs[self._cache_name()] = self._model._reorder_cache(cache, parents)
        elif hasattr(cache, "reorder_cache"):
            cache.reorder_cache(parents)
        else:
            raise ValueError(
                f"beam search cannot reorder the cache of {type(self._model).__name__}; "
                "pass use_cache=False or num_beams=1"
            )
