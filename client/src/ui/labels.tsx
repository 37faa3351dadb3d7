import type { ReactNode } from 'react'
import type { Api, Side } from '../api/types.ts'
import { t } from '../locale/index.ts'
import { stripProvider } from '../variants.ts'

type State =
  Api['Job']['state'] | Api['TrialStatus']['state'] | Api['GateVerdict']['verdict'] | Api['TaskVerdict']['finding']

const SUCCESS_STATES: State[] = ['passed', 'passing', 'improved']
const FAILURE_STATES: State[] = ['failed', 'failing', 'regressed', 'violated']
const NEUTRAL_STATES: State[] = ['queued', 'cancelled', 'finished']

/**
 * A colored tag for `state`. With `unchecked`, a pass is displayed as "Finished", because without checks it means only
 * that the agent finished.
 */
export function StateTag({ state: reportedState, unchecked }: { state: State; unchecked?: boolean }) {
  const state = unchecked && (reportedState === 'passed' || reportedState === 'passing') ? 'finished' : reportedState
  const tone = SUCCESS_STATES.includes(state)
    ? 'success'
    : FAILURE_STATES.includes(state)
      ? 'danger'
      : state === 'running'
        ? 'info'
        : 'warning'
  return (
    <span className="tag" data-tone={NEUTRAL_STATES.includes(state) ? undefined : tone}>
      {t(`state.${state}`)}
    </span>
  )
}

/** The A or B badge for `side`. */
export const SideBadge = ({ side }: { side: Side }) => (
  <span className="side-badge" data-side={side}>
    {side.toUpperCase()}
  </span>
)

/** The `variant` key without its provider. The tooltip has the full key. */
export const VariantName = ({ variant }: { variant: string }) => (
  <span className="mono truncate" title={variant}>
    {stripProvider(variant)}
  </span>
)

/** A horizontal list of `metrics`, each a `[name, value]` pair. */
export const MetricList = ({ metrics }: { metrics: ReactNode[][] }) => (
  <dl className="card metrics">
    {metrics.map(([name, value], index) => (
      <div key={index}>
        <dt>{name}</dt>
        <dd>
          <b>{value}</b>
        </dd>
      </div>
    ))}
  </dl>
)

/**
 * Renders backtick-delimited spans of `text` as code. Use it for Agent Lab's own messages, which quote commands and
 * paths that way.
 */
export const renderInlineCode = (text: string) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? <code key={index}>{part}</code> : part))
