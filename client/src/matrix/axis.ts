export const TICK_FRACTIONS = [0, 0.25, 0.5, 0.75, 1]

const LOG_SCALE_MIN_RATIO = 20

/**
 * Returns the `ticks` of an axis for `tokenCounts`, and `normalize`, which maps a count to a position from 0 to 1. The
 * axis is linear from zero, or logarithmic if one large value would make the others overlap.
 */
export function createTokenAxis(tokenCounts: number[]) {
  const maxTokens = Math.max(4, ...tokenCounts)
  const minTokens = Math.min(...tokenCounts.filter(Boolean))
  if (maxTokens / minTokens > LOG_SCALE_MIN_RATIO) {
    const [low, high] = [Math.floor(Math.log10(minTokens)), Math.ceil(Math.log10(maxTokens))]
    const ticks = Array.from({ length: high - low + 1 }, (_, step) => 10 ** (low + step))
    return { ticks, normalize: (tokens: number) => Math.max(0, (Math.log10(tokens) - low) / (high - low)) }
  }
  const magnitude = 10 ** Math.floor(Math.log10(maxTokens))
  const axisMax = magnitude * ([1.2, 2, 4, 6, 8].find((factor) => factor * magnitude > maxTokens) ?? 12)
  return {
    ticks: TICK_FRACTIONS.map((fraction) => fraction * axisMax),
    normalize: (tokens: number) => tokens / axisMax,
  }
}
