import { t, useLanguage } from './index.ts'

/**
 * Calls `createFormatter` once per language. Constructing an Intl formatter is much slower than using one, and lists
 * format values while scrolling.
 */
function createCachedFormatter(createFormatter: (language: string) => { format(value: number): string }) {
  const formatters = { en: createFormatter('en'), zh: createFormatter('zh') }
  return (value: number) => formatters[useLanguage.getState()].format(value)
}

const createNumberFormatter = (options: Intl.NumberFormatOptions) =>
  createCachedFormatter((language) => new Intl.NumberFormat(language, options))
const formatDateTime = createCachedFormatter(
  (language) => new Intl.DateTimeFormat(language, { dateStyle: 'medium', timeStyle: 'short' }),
)

/** Formats a number with at most one decimal digit. */
export const formatNumber = createNumberFormatter({ maximumFractionDigits: 1 })

/** Formats a fraction from 0 to 1 as an integer percentage. */
export const formatPercent = createNumberFormatter({ style: 'percent' })
const formatCompactNotation = createNumberFormatter({ notation: 'compact', maximumFractionDigits: 1 })

/**
 * Formats `value` in compact notation. It is rounded first: Chinese abbreviates only from 10,000, and a smaller mean
 * needs no decimals.
 */
export const formatCompactNumber = (value: number) => formatCompactNotation(Math.round(value))

/** Formats the fractions `low` and `high` as a percentage range. */
export const formatPercentRange = ([low = 0, high = 1]: number[]) => `${Math.round(low * 100)}–${formatPercent(high)}`

/** Formats `durationMs` in milliseconds, seconds, minutes or hours, depending on its magnitude. */
export function formatDuration(durationMs: number) {
  if (durationMs < 1000) return t('unit.ms', { n: Math.round(durationMs) })
  if (durationMs < 120_000) return t('unit.seconds', { n: formatNumber(durationMs / 1000) })
  return durationMs < 7_200_000
    ? t('unit.minutes', { n: formatNumber(durationMs / 60_000) })
    : t('unit.hours', { n: formatNumber(durationMs / 3_600_000) })
}

/** Formats `epochMs` as a local date and time. Returns an empty string for 0. */
export const formatTimestamp = (epochMs: number) => (epochMs ? formatDateTime(epochMs) : '')

/** Formats `callCount` and `tokenCount`, for example as "3 calls · 1.2K tokens". */
export function formatUsage(callCount: number, tokenCount: number) {
  const calls = t('unit.calls', { n: Math.round(callCount * 10) / 10 })
  return `${calls} · ${t('unit.tokens', { n: formatCompactNumber(tokenCount) })}`
}
