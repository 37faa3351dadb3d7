import { useMutation } from '@tanstack/react-query'
import { type ReactNode, useState } from 'react'
import { api } from '../api/client.ts'
import { useIsAttached } from '../api/queries.ts'
import type { Api } from '../api/types.ts'
import { SessionLink } from '../dsh/SessionLink.tsx'
import { formatCompactNumber, formatDuration, formatTimestamp, formatUsage } from '../locale/format.ts'
import { t } from '../locale/index.ts'
import { showComparison, useLabStore } from '../state.ts'
import { Button } from '../ui/Button.tsx'
import { Collapsible } from '../ui/Collapsible.tsx'
import { StateTag, VariantName } from '../ui/labels.tsx'
import { ErrorNotice, FaultNotice } from '../ui/Notice.tsx'
import { IncrementalList } from '../ui/Pagination.tsx'
import { BudgetFields } from './BudgetFields.tsx'
import type { Job } from './jobs.ts'

const MAX_EXPANDED_TRIALS = 4
const isActive = (trial: Api['TrialStatus']) => trial.state === 'queued' || trial.state === 'running'

/** The progress, controls and trials of `job`. `actions` adds controls to the header. */
export function JobCard({ job, actions }: { job: Job; actions?: ReactNode }) {
  const isAttached = useIsAttached()
  const [budget, setBudget] = useState(job.budget)
  const isOutOfBudget = job.state === 'out-of-budget'
  const params = { path: { job_id: job.id } }
  const cancelMutation = useMutation({
    mutationFn: (trial?: number) => api.POST('/jobs/{job_id}/cancel', { params, body: { trial } }),
  })
  const resumeMutation = useMutation({
    // A budget in the request overrides the limits in a suite file, so send one only if the user edited it.
    mutationFn: () => api.POST('/jobs/{job_id}/resume', { params, body: isOutOfBudget ? { budget } : {} }),
    onSuccess: () => useLabStore.setState({ watched: job.id }),
  })
  const countTrials = (state: Api['TrialStatus']['state']) => job.trials.filter((trial) => trial.state === state).length
  const uncheckedCount = job.trials.filter((trial) => trial.state === 'passed' && trial.result?.unchecked).length
  const [passedCount, failedCount, trialCount] = [
    countTrials('passed') - uncheckedCount,
    countTrials('failed'),
    job.trials.length,
  ]
  const completedCount = passedCount + failedCount + uncheckedCount
  const isRunning = job.state === 'running'
  const isResumable = isAttached && !isRunning && job.state !== 'finished'
  const isBudgetExhausted =
    job.spentTokens >= (budget.tokens ?? Infinity) || job.spentMs >= (budget.minutes ?? Infinity) * 60_000
  const summary = (
    <>
      <span className="no-shrink">
        {t('job.progress', { done: completedCount, total: trialCount, passed: passedCount, failed: failedCount })}
        {uncheckedCount > 0 && ` · ${t('job.unchecked', { n: uncheckedCount })}`}
      </span>
      <span
        className="progress grow"
        role="progressbar"
        aria-label={job.title}
        aria-valuemax={trialCount}
        aria-valuenow={completedCount}
      >
        <i data-tone="success" style={{ width: `${(passedCount / trialCount) * 100}%` }} />
        <i style={{ width: `${(uncheckedCount / trialCount) * 100}%` }} />
        <i data-tone="danger" style={{ width: `${(failedCount / trialCount) * 100}%` }} />
        <i data-tone="info" style={{ width: `${(countTrials('running') / trialCount) * 100}%` }} />
      </span>
      <span className="muted small no-shrink">
        {t('unit.tokens', { n: formatCompactNumber(job.spentTokens) })} · {formatDuration(job.spentMs)}
      </span>
    </>
  )
  return (
    <article className="card job" aria-label={job.title}>
      <header className="flex-row">
        <StateTag state={job.state} />
        <h3 className="truncate" title={job.id}>
          {job.title}
        </h3>
        <span className="muted small grow no-shrink">{formatTimestamp(job.createdAt)}</span>
        {isRunning && <Button onClick={() => cancelMutation.mutate(undefined)}>{t('cancel')}</Button>}
        {isResumable && (
          <Button
            icon="play"
            disabled={resumeMutation.isPending || (isOutOfBudget && isBudgetExhausted)}
            onClick={() => resumeMutation.mutate()}
          >
            {t('job.resume')}
          </Button>
        )}
        {actions}
      </header>
      <ErrorNotice error={cancelMutation.error ?? resumeMutation.error} />
      {job.state === 'could-not-run' && (
        <FaultNotice fault={job.trials.find((trial) => trial.result?.fault)?.result?.fault} />
      )}
      {isResumable && isOutOfBudget && (
        <div className="stack padded">
          <div className="fields">
            <BudgetFields budget={budget} onChange={setBudget} />
          </div>
          <p className="muted small">{t('job.raiseBudget')}</p>
        </div>
      )}
      <Collapsible summary={summary} defaultOpen={trialCount <= MAX_EXPANDED_TRIALS}>
        <div>
          <IncrementalList items={job.trials} batchSize={50}>
            {(trial) => (
              <TrialRow
                key={trial.number}
                trial={trial}
                title={trial.title === job.title ? '' : trial.title}
                onCancel={
                  isRunning && trialCount > 1 && isActive(trial) ? () => cancelMutation.mutate(trial.number) : undefined
                }
              />
            )}
          </IncrementalList>
        </div>
      </Collapsible>
    </article>
  )
}

function TrialRow({ trial, title, onCancel }: { trial: Api['TrialStatus']; title: string; onCancel?(): void }) {
  const { runId, baselineId, sessionId, result } = trial
  const failureMessage = trial.state === 'cancelled' ? '' : (result?.fault?.cause ?? result?.failedChecks[0])
  return (
    <div className="flex-row trial">
      <span className="trial-state">
        <StateTag state={trial.state} unchecked={result?.unchecked} />
      </span>
      {title && <span className="truncate">{title}</span>}
      {trial.arm && <strong className="truncate">{trial.arm}</strong>}
      <VariantName variant={trial.variant} />
      <span className="muted small truncate grow" title={failureMessage}>
        {failureMessage}
      </span>
      {trial.state !== 'queued' && (
        <span className="muted small no-shrink">{formatUsage(trial.calls, trial.tokens)}</span>
      )}
      {runId && (
        <Button appearance="subtle" onClick={() => showComparison(baselineId ?? runId, baselineId && runId)}>
          {t('tab.compare')}
        </Button>
      )}
      {onCancel && (
        <Button appearance="subtle" onClick={onCancel}>
          {t('job.cancelTrial')}
        </Button>
      )}
      {sessionId && <SessionLink sessionId={sessionId} />}
    </div>
  )
}
