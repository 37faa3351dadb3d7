import type { ReactNode } from 'react'
import type { Api, Side } from '../api/types.ts'
import { CheckResults } from '../checks/CheckResults.tsx'
import { formatTimestamp } from '../locale/format.ts'
import { t, translateName } from '../locale/index.ts'
import { Collapsible } from '../ui/Collapsible.tsx'
import { SideBadge, StateTag, VariantName } from '../ui/labels.tsx'

/** Returns the title of `run`, falling back to the start of its prompt and then to its ID. */
export const getRunTitle = (run: { id: string; title: string; prompt: string }) =>
  run.title || run.prompt.slice(0, 300) || run.id

/** The container for the run on one `side`, with `actions` in its header. */
export function RunCard({ side, actions, children }: { side: Side; actions?: ReactNode; children: ReactNode }) {
  return (
    <section className="card run-card" aria-label={t(`side.${side}`)}>
      <header className="flex-row">
        <SideBadge side={side} />
        <span className="muted grow truncate">{t(`side.${side}`)}</span>
        {actions}
      </header>
      {children}
    </section>
  )
}

type RunHeadingFields = Pick<Api['ComparedRun'], 'id' | 'title' | 'prompt' | 'variant' | 'session' | 'endReason'>

/** The title, variant, timestamp and end reason of `run`. */
export function RunHeading({ run }: { run: RunHeadingFields }) {
  return (
    <span className="grow run-heading">
      <strong className="truncate" title={`${getRunTitle(run)}\n${run.id}`}>
        {getRunTitle(run)}
      </strong>
      <span className="flex-row muted small">
        <VariantName variant={run.variant} />
        <span className="truncate grow">{formatTimestamp(run.session.updatedAt)}</span>
        <EndReasonTag reason={run.endReason} />
      </span>
    </span>
  )
}

/** A tag for the end `reason` of a run. Renders nothing for a completed run. */
export function EndReasonTag({ reason }: { reason: string | null }) {
  return reason === 'completed' ? null : (
    <span className="tag" data-tone="warning">
      {translateName('end', reason ?? 'open')}
    </span>
  )
}

/** The status of `grade`, expandable to the individual check results. */
export function GradeSummary({ grade }: { grade: Api['RunGrade'] }) {
  const summary = (
    <>
      <StateTag state={grade.status} unchecked={grade.unchecked} />
      <span className="muted small truncate">{summarizeGrade(grade)}</span>
    </>
  )
  return (
    <Collapsible summary={summary}>
      <CheckResults grade={grade} />
    </Collapsible>
  )
}

function summarizeGrade({ status, results, unchecked, fault }: Api['RunGrade']) {
  if (fault) return fault.cause
  if (status === 'passed') return unchecked ? t('checks.none') : t('checks.count', { n: results.length - 1 })
  const typeLabels = results
    .filter((result) => result.status === status)
    .map((result) => translateName('check', result.type))
  return t(status === 'failed' ? 'checks.failed' : 'checks.inconclusive', {
    names: [...new Set(typeLabels)].join(' · '),
  })
}
