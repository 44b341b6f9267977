"""The entry point: ``model.generate`` prepares the call, and a loop of this package decodes."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any, Literal

import torch
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerationMode

from nanproof.transformers._beam_search import beam_search
from nanproof.transformers._internals import Stepper, check_model, check_version
from nanproof.transformers._outputs import Recorder
from nanproof.transformers._processors import Scorer
from nanproof.transformers._search import Search
from nanproof.transformers._single_search import single_search

_SINGLE_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
_BEAM_MODES = (GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)


def generate(
    model: Any, *args: Any, on_dead: Literal["stop", "raise"] = "stop", **kwargs: Any
) -> Any:
    """Generate as ``model.generate`` does, but discard every row that has no token left.

    A row is killed when any logits processor sets all its scores to ``-inf``. No later
    processor can revive it, and the search goes on with the live beams. Greedy search,
    sampling, beam search and beam sampling are supported. The model is not modified.

    Parameters
    ----------
    model : transformers.PreTrainedModel
        A decoder-only or encoder-decoder model that can generate.
    *args, **kwargs
        What ``model.generate`` takes.
    on_dead : {"stop", "raise"}
        What becomes of a returned sequence with no live beam left. ``"stop"`` ends it
        with padding and flags it; ``"raise"`` raises.

    Returns
    -------
    transformers.utils.ModelOutput
        The output of ``model.generate(..., return_dict_in_generate=True)`` with one more
        field, ``dead``: a bool tensor with one entry for each row of ``sequences``.

    Raises
    ------
    ValueError
        If the decoding mode is not supported, a live row's scores hold NaN, or a
        sequence is dead and `on_dead` is ``"raise"``.
    RuntimeError
        If the installed version of transformers is not supported.
    """
    check_version()
    if on_dead not in ("stop", "raise"):
        raise ValueError(f"on_dead must be 'stop' or 'raise', got {on_dead!r}")
    if not callable(getattr(model, "generate", None)):
        raise TypeError(
            f"model must be a transformers model that can generate, got {type(model).__name__}"
        )
    options = _by_name(model, args, kwargs)
    _refuse_other_loops(model, options)
    _apply_tokenizer_options(model, options)
    _ask_for_dict(options)
    streamer = options.get("streamer")
    outputs = []

    # transformers matches these parameter names against those of its own loop.
    def decode(
        model: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        check_model(model, options.get("synced_gpus"))
        mode = generation_config.get_generation_mode(options.get("assistant_model"))
        if mode not in _SINGLE_MODES + _BEAM_MODES:
            raise _unsupported(mode.value.replace("_", " "))
        search = Search(
            config=generation_config,
            stepper=Stepper(model, generation_config, model_kwargs),
            scorer=Scorer(logits_processor),
            recorder=Recorder(generation_config, model.config.is_encoder_decoder),
            stopping_criteria=stopping_criteria,
            raise_on_dead=on_dead == "raise",
        )
        if mode in _BEAM_MODES:
            outputs.append(beam_search(search, input_ids))
        else:
            outputs.append(single_search(search, input_ids, streamer))
        return outputs[-1]

    try:
        result = model.generate(custom_generate=decode, **options)
    finally:
        # After an error too, or a thread that reads the stream would wait for ever.
        if streamer is not None:
            streamer.end()
    return _with_flags(model, result, outputs)


def _unsupported(mode: str) -> ValueError:
    return ValueError(
        f"nanproof.transformers.generate does not support {mode}; "
        "use greedy search, sampling, beam search or beam sampling"
    )


def _by_name(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all the arguments of ``model.generate`` as keywords."""
    # A wrapper's ``generate(*args, **kwargs)`` stands for the standard signature.
    names = _positional_names(model.generate) or _positional_names(GenerationMixin.generate)[1:]
    if len(args) > len(names):
        raise TypeError(
            f"model.generate takes at most {len(names)} positional arguments, got {len(args)}"
        )
    named = dict(zip(names, args, strict=False))
    if repeated := named.keys() & kwargs.keys():
        raise TypeError(f"generate got multiple values for argument {min(repeated)!r}")
    return named | kwargs


def _positional_names(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


def _setting(model: Any, options: dict[str, Any], name: str) -> Any:
    """Look a generation setting up in the order that transformers does."""
    if name in options:
        return options[name]
    value = getattr(options.get("generation_config"), name, None)
    if value is None:
        return getattr(getattr(model, "generation_config", None), name, None)
    return value


def _refuse_other_loops(model: Any, options: dict[str, Any]) -> None:
    """Refuse what transformers would act on before the decoding mode can be checked."""
    if options.pop("custom_generate", None) is not None:
        raise _unsupported("custom_generate")
    if options.get("cache_implementation") == "paged":
        raise _unsupported("continuous batching (cache_implementation='paged')")
    num_beams = _setting(model, options, "num_beams") or 1
    if num_beams > 1 and options.get("streamer") is not None:
        raise ValueError(
            f"streamer needs num_beams=1, got num_beams={num_beams}: "
            "the best beam is not known until the search ends"
        )


def _apply_tokenizer_options(model: Any, options: dict[str, Any]) -> None:
    """Apply the options that need ``tokenizer``, which transformers drops for a custom loop."""
    tokenizer = options.get("tokenizer")
    if tokenizer is None:
        return
    if (stop_strings := _setting(model, options, "stop_strings")) is not None:
        criteria = StoppingCriteriaList(options.get("stopping_criteria") or [])
        if not any(type(criterion) is StopStringCriteria for criterion in criteria):
            criteria.append(StopStringCriteria(tokenizer, stop_strings))
        options.update(stopping_criteria=criteria, stop_strings=None)
    if _setting(model, options, "token_healing"):
        for name in ("inputs", "input_ids"):
            if options.get(name) is not None:
                options[name] = model.heal_tokens(options[name], tokenizer)
        options["token_healing"] = False


def _ask_for_dict(options: dict[str, Any]) -> None:
    """Set ``return_dict_in_generate`` without mixing keywords into a call that has a config."""
    options.pop("return_dict_in_generate", None)
    if options.get("generation_config") is None:
        options["return_dict_in_generate"] = True
    else:
        options["generation_config"] = copy.copy(options["generation_config"])
        options["generation_config"].return_dict_in_generate = True


def _with_flags(model: Any, result: Any, outputs: list[Any]) -> Any:
    """Return the result with its flags, which a model's own ``generate`` may have dropped."""
    if len(outputs) == 1 and isinstance(result, Mapping) and "sequences" in result:
        (output,) = outputs
        if result is output:
            return output
        if torch.equal(result["sequences"], output.sequences):
            return type(output)(**{**result, "dead": output.dead})
    raise _unsupported(
        f"{type(model).__name__} with these arguments, since its generate method does not "
        "return the sequences of one search"
    )
