"""The scoring function of the alignment. An unpaired call scores 0."""

from .normalized_calls import NormalizedCall

SAME_TOOL_SCORE = 2000
MAX_SHARED_WORDS_SCORE = 5000
SAME_ARGUMENTS_SCORE = 2500
SAME_RESULT_SCORE = 500


def compute_word_weight(item: NormalizedCall) -> int:
    """Return the maximum score for one word that `item` shares with another call."""
    return MAX_SHARED_WORDS_SCORE // (len(item.get_words()) or 1)


def compute_pair_score(a: NormalizedCall, b: NormalizedCall) -> int:
    """Return the score for pairing `a` with `b`.

    It is highest for equivalent calls, so the common prefix and suffix of two traces can be paired without a search.
    """
    if a.call.name != b.call.name:
        return 0
    left, right = a.get_words(), b.get_words()
    score = SAME_TOOL_SCORE + len(left & right) * (MAX_SHARED_WORDS_SCORE // (max(len(left), len(right)) or 1))
    if a.identity == b.identity:
        score += SAME_ARGUMENTS_SCORE + SAME_RESULT_SCORE * (a.equivalence_class == b.equivalence_class)
    return score
