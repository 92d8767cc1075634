"""Puts the fused ops into a model of transformers."""

from .apply import patch
from .report import PatchReport

__all__ = ["PatchReport", "patch"]
