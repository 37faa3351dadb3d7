import type { Api } from '../api/types.ts'
import { formatCompactNumber, formatDuration, formatNumber } from '../locale/format.ts'
import { t } from '../locale/index.ts'

const formatTokenCount = (value: number) => (value < 100_000 ? formatNumber(value) : formatCompactNumber(value))
const METRIC_FORMATTERS = [
  ['toolCalls', formatNumber],
  ['failures', formatNumber],
  ['totalTokens', formatTokenCount],
  ['durationMs', formatDuration],
  ['steps', formatNumber],
] as const

/** The similarity score and the change in each metric from run A to run B. */
export function ComparisonMetrics({ comparison: { score, parts, metrics } }: { comparison: Api['Comparison'] }) {
  return (
    <dl className="card metrics">
      <div>
        <dt title={t('metric.weights')}>{t('metric.similarity')}</dt>
        <dd>
          <b>{formatNumber(score)}</b> <span className="muted">/ 100</span>
        </dd>
        <dd className="muted small">
          {t('metric.parts', {
            trace: Math.round(parts.trace),
            tokens: Math.round(parts.tokens),
            failures: Math.round(parts.failures),
          })}
        </dd>
      </div>
      {METRIC_FORMATTERS.map(([name, formatValue]) => {
        const { a = 0, b = 0, delta = 0 } = metrics.find((metric) => metric.name === name) ?? {}
        return (
          <div key={name}>
            <dt>{t(`metric.${name}`)}</dt>
            <dd>
              <span className="muted">{formatValue(a)} →</span> <b>{formatValue(b)}</b>
            </dd>
            <dd className="small tone-text" data-tone={delta > 0 ? 'danger' : delta < 0 ? 'success' : undefined}>
              {delta ? `${delta > 0 ? '▲ +' : '▼ −'}${formatValue(Math.abs(delta))}` : t('metric.unchanged')}
            </dd>
          </div>
        )
      })}
    </dl>
  )
}
