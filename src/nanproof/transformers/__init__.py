"""Text generation with Hugging Face transformers in which a sequence can be killed."""

from nanproof.transformers._generate import generate
from nanproof.transformers._processors import KillBeams

__all__ = ["KillBeams", "generate"]
