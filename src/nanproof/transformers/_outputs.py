"""transformers' output classes with a ``dead`` field, and the per-step records that fill them."""

from dataclasses import dataclass
from typing import Any

from transformers import generation


@dataclass
class DecoderOnlyOutput(generation.GenerateDecoderOnlyOutput):  # type: ignore[misc]
    dead: Any = None


@dataclass
class EncoderDecoderOutput(generation.GenerateEncoderDecoderOutput):  # type: ignore[misc]
    dead: Any = None


@dataclass
class BeamDecoderOnlyOutput(generation.GenerateBeamDecoderOnlyOutput):  # type: ignore[misc]
    dead: Any = None


@dataclass
class BeamEncoderDecoderOutput(generation.GenerateBeamEncoderDecoderOutput):  # type: ignore[misc]
    dead: Any = None


class Recorder:
    """Collects what the ``output_*`` settings ask for."""

    def __init__(self, config: Any, is_encoder_decoder: bool) -> None:
        self._config = config
        self._is_encoder_decoder = is_encoder_decoder
        names = []
        if config.output_scores:
            names += ["scores"]
        if config.output_logits:
            names += ["logits"]
        if config.output_attentions:
            names += (
                ["decoder_attentions", "cross_attentions"] if is_encoder_decoder else ["attentions"]
            )
        if config.output_hidden_states:
            names += ["decoder_hidden_states" if is_encoder_decoder else "hidden_states"]
        self._records: dict[str, tuple[Any, ...]] = dict.fromkeys(names, ())

    @property
    def scores(self) -> tuple[Any, ...] | None:
        return self._records.get("scores")

    def record(self, model_outputs: Any, **own: Any) -> None:
        """Keep one step's values: those given by name, and the rest from the model's outputs."""
        for name in self._records:
            self._records[name] += (own[name] if name in own else getattr(model_outputs, name),)

    def output(self, encoder_outputs: Any, **fields: Any) -> Any:
        """Return the output object that holds the records and `fields`."""
        fields |= self._records
        beams = "beam_indices" in fields
        if not self._is_encoder_decoder:
            return (BeamDecoderOnlyOutput if beams else DecoderOnlyOutput)(**fields)
        if self._config.output_attentions:
            fields["encoder_attentions"] = encoder_outputs.get("attentions")
        if self._config.output_hidden_states:
            fields["encoder_hidden_states"] = encoder_outputs.get("hidden_states")
        return (BeamEncoderDecoderOutput if beams else EncoderDecoderOutput)(**fields)
