"""Update rules, one small file each."""

from .rule import Rule

__all__ = ["Rule"]
