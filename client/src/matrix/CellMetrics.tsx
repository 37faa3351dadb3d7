import type { CSSProperties } from 'react'
import type { Api } from '../api/types.ts'
import { formatPercent, formatPercentRange, formatUsage } from '../locale/format.ts'
import { t } from '../locale/index.ts'
import { formatDifferences } from './differences.ts'

const MAX_VISIBLE_PARTS = 2

type TrialTotals = Omit<Api['VariantTotal'], 'key' | 'tasks'>

/**
 * Returns the cell color for `rate`, from red through amber to green, or to gray if `unchecked`. The rate is always
 * displayed as text as well.
 */
export function getHeatMapStyle(rate: number | null, unchecked: boolean): CSSProperties {
  if (rate === null) return {}
  const [endColor, ratio] =
    rate < 0.5 ? ['--danger', 1 - rate * 2] : [unchecked ? '--muted' : '--success', rate * 2 - 1]
  const colorSpace = endColor === '--muted' ? 'oklab' : 'oklch'
  return { '--tone': `color-mix(in ${colorSpace}, var(${endColor}) ${ratio * 100}%, var(--warning))` } as CSSProperties
}

/**
 * The pass rate and mean usage in `totals`. With `isAggregate`, the passed/total fraction is omitted, because a rate
 * across several tasks does not equal that fraction. `otherParts` are listed separately, because `totals` excludes them.
 */
export function CellMetrics({
  totals,
  hasMixedConfigurations,
  otherParts = [],
  isAggregate,
}: {
  totals: TrialTotals
  hasMixedConfigurations?: boolean
  otherParts?: Api['MatrixCell'][]
  isAggregate?: boolean
}) {
  const { rate, interval, passed, total, couldNotRun } = totals
  return (
    <>
      <span className="flex-row">
        <b>{rate === null ? '—' : formatPercent(rate)}</b>
        <span className="grow">{total > 0 && !isAggregate && `${passed}/${total}`}</span>
        {interval && <small title={t('matrix.interval')}>{formatPercentRange(interval)}</small>}
      </span>
      {total > 0 && <small>{formatUsage(totals.meanToolCalls ?? 0, totals.meanTokens ?? 0)}</small>}
      {total > 0 && isAggregate && <small>{t('unit.trials', { n: total })}</small>}
      {couldNotRun > 0 && <small>{t('matrix.couldNotRun', { n: couldNotRun })}</small>}
      {hasMixedConfigurations && <small>≠ {t('matrix.mixed')}</small>}
      {otherParts.slice(0, MAX_VISIBLE_PARTS).map((part, index) => (
        <small key={index} className="flex-row compact cell-part" title={formatDifferences(part.differences)}>
          <span className="truncate grow">≠ {formatDifferences(part.differences)}</span>
          {part.passed}/{part.total}
        </small>
      ))}
      {otherParts.length > MAX_VISIBLE_PARTS && (
        <small>{t('matrix.moreParts', { n: otherParts.length - MAX_VISIBLE_PARTS })}</small>
      )}
    </>
  )
}
