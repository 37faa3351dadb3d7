import { useState } from 'react'
import type { Api } from '../api/types.ts'
import { formatCompactNumber, formatPercent } from '../locale/format.ts'
import { t } from '../locale/index.ts'
import { VariantName } from '../ui/labels.tsx'
import { createTokenAxis, TICK_FRACTIONS } from './axis.ts'

const PLOT_BOUNDS = { width: 520, height: 260, left: 50, right: 496, top: 16, bottom: 216 }

/** A scatter plot of pass rate against mean tokens for `variants`, with a legend table. */
export function PassRatePlot({ variants }: { variants: Api['VariantTotal'][] }) {
  const [hoveredKey, setHoveredKey] = useState<string>()
  const points = variants.flatMap(({ rate, interval, meanTokens, ...rest }) =>
    rate === null || !interval ? [] : [{ ...rest, rate, interval, tokens: meanTokens ?? 0 }],
  )
  if (!points.length) return null
  const { ticks, normalize } = createTokenAxis(points.map((point) => point.tokens))
  const scaleX = (tokens: number) => PLOT_BOUNDS.left + normalize(tokens) * (PLOT_BOUNDS.right - PLOT_BOUNDS.left)
  const scaleY = (rate: number) => PLOT_BOUNDS.bottom - rate * (PLOT_BOUNDS.bottom - PLOT_BOUNDS.top)
  return (
    <section className="card">
      <header className="flex-row">
        <h3>{t('plot.title')}</h3>
        <span className="muted">{t('plot.hint')}</span>
      </header>
      <div className="plot">
        <svg viewBox={`0 0 ${PLOT_BOUNDS.width} ${PLOT_BOUNDS.height}`} role="img" aria-label={t('plot.title')}>
          {TICK_FRACTIONS.map((rate) => (
            <g key={rate}>
              <line x1={PLOT_BOUNDS.left} x2={PLOT_BOUNDS.right} y1={scaleY(rate)} y2={scaleY(rate)} />
              <text x={PLOT_BOUNDS.left - 14} y={scaleY(rate) + 4} textAnchor="end">
                {formatPercent(rate)}
              </text>
            </g>
          ))}
          {ticks.map((tick) => (
            <text key={tick} x={scaleX(tick)} y={PLOT_BOUNDS.bottom + 22} textAnchor="middle">
              {formatCompactNumber(tick)}
            </text>
          ))}
          <text x={(PLOT_BOUNDS.left + PLOT_BOUNDS.right) / 2} y={PLOT_BOUNDS.height - 4} textAnchor="middle">
            {t('plot.tokens')}
          </text>
          {points.map(({ key, tokens, rate, interval: [low = 0, high = 1] }, index) => (
            <g key={key} className="point" opacity={hoveredKey && hoveredKey !== key ? 0.12 : 1}>
              <title>{key}</title>
              <path d={`M${scaleX(tokens) - 4} ${scaleY(low)}h8m-4 0V${scaleY(high)}m-4 0h8`} />
              <circle cx={scaleX(tokens)} cy={scaleY(rate)} r={9} />
              <text x={scaleX(tokens)} y={scaleY(rate) + 4} textAnchor="middle">
                {index + 1}
              </text>
            </g>
          ))}
        </svg>
        <table className="table" aria-label={t('plot.title')}>
          <thead>
            <tr>
              <th scope="col">{t('matrix.variant')}</th>
              <th scope="col">{t('plot.tasks')}</th>
              <th scope="col">{t('matrix.passRate')}</th>
              <th scope="col">{t('plot.tokensPerPass')}</th>
            </tr>
          </thead>
          <tbody onPointerLeave={() => setHoveredKey(undefined)}>
            {points.map(({ key, rate, tasks, tokensPerSolved }, index) => (
              <tr key={key} onPointerEnter={() => setHoveredKey(key)}>
                <th scope="row">
                  <span className="flex-row">
                    <span className="point-number">{index + 1}</span>
                    <VariantName variant={key} />
                  </span>
                </th>
                <td>{tasks}</td>
                <td>{formatPercent(rate)}</td>
                <td>{tokensPerSolved === null ? '—' : formatCompactNumber(tokensPerSolved)}</td>
              </tr>
            ))}
          </tbody>
        </table>
      </div>
    </section>
  )
}
