"""Estimates from the number of passes in a number of trials."""

from math import comb, sqrt

_Z_95 = 1.959963984540054


def compute_wilson_interval(passed: float, total: float) -> tuple[float, float]:
    """Return the 95% score interval (Wilson, 1927) of the rate `passed` / `total`.

    Its coverage remains adequate for a small `total` and for rates of 0 and 1.
    """
    if not total:
        return 0.0, 1.0
    center = passed + _Z_95**2 / 2
    margin = _Z_95 * sqrt(passed * (total - passed) / total + _Z_95**2 / 4)
    scale = total + _Z_95**2
    return (center - margin) / scale if passed else 0.0, (center + margin) / scale if passed < total else 1.0


def compute_pass_all_k(passed: int, total: int, k: int) -> float | None:
    """Return pass^k: the probability that `k` of the `total` trials, sampled without replacement, all `passed`.

    Return None if `total` is less than `k`.
    """
    return comb(passed, k) / comb(total, k) if total >= k else None


def compute_pass_at_k(passed: int, total: int, k: int) -> float | None:
    """Return pass@k: the probability that at least one of `k` trials, sampled as for pass^k, `passed`.

    Return None if `total` is less than `k`.
    """
    all_fail_probability = compute_pass_all_k(total - passed, total, k)
    return None if all_fail_probability is None else 1 - all_fail_probability
