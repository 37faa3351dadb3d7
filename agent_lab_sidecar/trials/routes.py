"""Compares the routes of variants. A route is a provider, a model and an effort."""

from ..records.keys import Variant


def format_route(variant: Variant) -> str:
    """Return the key of `variant` without its preset and its label."""
    return Variant(variant.provider, variant.model, variant.effort).key


def matches_route(requested: Variant, actual: Variant) -> bool:
    """Return whether `actual` has the route of `requested`. The default effort matches any effort."""
    is_same_model = (requested.provider, requested.model) == (actual.provider, actual.model)
    return is_same_model and requested.effort in (None, actual.effort)
