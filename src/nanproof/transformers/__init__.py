"""For Hugging Face transformers: generation that can kill a sequence, and a watcher."""

from nanproof.transformers._generate import generate
from nanproof.transformers._processors import KillBeams
from nanproof.transformers._watch import Watch

__all__ = ["KillBeams", "Watch", "generate"]
