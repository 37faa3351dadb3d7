import { keepPreviousData, useMutation, useQuery } from '@tanstack/react-query'
import { useState } from 'react'
import { api, invalidateStoreQueries, unwrapData } from '../api/client.ts'
import { getCommandPollInterval, useIsAttached } from '../api/queries.ts'
import { type Api, SIDES } from '../api/types.ts'
import { formatDistinctFields } from '../compare/ConfigurationDiff.tsx'
import { GradeSummary } from '../compare/RunCard.tsx'
import { SessionLink } from '../dsh/SessionLink.tsx'
import {
  formatCompactNumber,
  formatDuration,
  formatPercent,
  formatPercentRange,
  formatTimestamp,
  formatUsage,
} from '../locale/format.ts'
import { t } from '../locale/index.ts'
import { type CellTarget, openDialog, showComparison, useLabStore } from '../state.ts'
import { Button } from '../ui/Button.tsx'
import { Dialog, DialogForm } from '../ui/Dialog.tsx'
import { Field } from '../ui/fields.tsx'
import { MetricList } from '../ui/labels.tsx'
import { ErrorNotice, QueryResult, StoreProblems } from '../ui/Notice.tsx'
import { Pagination } from '../ui/Pagination.tsx'
import { formatDifferences } from './differences.ts'
import { FailureFeatures } from './FailureFeatures.tsx'

const RUNS_PER_PAGE = 20

/** The metrics, failure features and runs of one matrix `cell`. */
export function CellDialog({ cell: { taskKey, variant, title } }: { cell: CellTarget }) {
  const isAttached = useIsAttached()
  const a = useLabStore((state) => state.a)
  const b = useLabStore((state) => state.b)
  const [offset, setOffset] = useState(0)
  const [fingerprint, setFingerprint] = useState('')
  const createCellQuery = (params: { offset: number; fingerprint?: string }) => {
    const query = { taskKey, variant, limit: RUNS_PER_PAGE, ...params }
    return {
      queryKey: ['store', 'cell', query],
      queryFn: () => unwrapData(api.GET('/matrix/cell', { params: { query } })),
    }
  }
  const unfilteredDetail = useQuery(createCellQuery({ offset: 0 })).data
  const parts = Object.entries(unfilteredDetail?.cell.parts ?? {})
  function getPartLabel(key: string, { differences }: Api['MatrixCell']) {
    const fields = unfilteredDetail?.fingerprints[key]
    const distinctFields = fields && formatDistinctFields(fields, Object.values(unfilteredDetail.fingerprints))
    return [formatDifferences(differences) || t('condition.current'), distinctFields].filter(Boolean).join(' · ')
  }
  const startStateMutation = useMutation({
    mutationFn: (runId: string) =>
      api.PUT('/tasks/{task_key}/start-state', { params: { path: { task_key: taskKey } }, body: { runId } }),
    onSuccess() {
      handleFingerprintChange('')
      return invalidateStoreQueries()
    },
  })
  const pageQuery = useQuery({
    ...createCellQuery({ offset, fingerprint: fingerprint || undefined }),
    placeholderData: keepPreviousData,
    refetchInterval: ({ state }) =>
      getCommandPollInterval(state.data?.runs.map((gradedRun) => gradedRun.judgement) ?? []),
  })
  function handleFingerprintChange(digest: string) {
    setFingerprint(digest)
    setOffset(0)
  }
  const footer = (
    <>
      {isAttached && (
        <Button
          icon="play"
          onClick={() =>
            openDialog({ kind: 'fill', target: { tasks: [{ key: taskKey, title }], variants: [variant] } })
          }
        >
          {t('cell.runMoreTrials')}
        </Button>
      )}
      <span className="muted small grow">{t('cell.pickHint')}</span>
      <Button type="submit" appearance="primary" disabled={!a || !b}>
        {t('cell.compare')}
      </Button>
    </>
  )
  return (
    <Dialog title={title} subtitle={variant} size="wide">
      <DialogForm footer={footer} onSubmit={() => showComparison(a, b)}>
        {parts.length > 0 && (
          <Field label={t('configuration.title')} hint={t('cell.mixedHint')}>
            <select value={fingerprint} onChange={({ target }) => handleFingerprintChange(target.value)}>
              <option value="">{t('cell.allConfigurations')}</option>
              {parts.map(([digest, part]) => (
                <option key={digest} value={digest}>
                  {getPartLabel(digest, part)} · {part.passed}/{part.total}
                </option>
              ))}
            </select>
          </Field>
        )}
        <ErrorNotice error={startStateMutation.error} />
        <QueryResult query={pageQuery}>
          {(detail) => (
            <>
              <StoreProblems problems={detail.problems} />
              <CellSummary cell={detail.cell} />
              {detail.separation && <FailureFeatures separation={detail.separation} />}
              <ul className="card" aria-label={t('pick.runs')}>
                {detail.runs.map((gradedRun) => (
                  <CellRun key={gradedRun.run.id} {...gradedRun} onSetStartState={startStateMutation.mutate} />
                ))}
              </ul>
              <Pagination offset={offset} pageSize={RUNS_PER_PAGE} total={detail.total} onChange={setOffset} />
            </>
          )}
        </QueryResult>
      </DialogForm>
    </Dialog>
  )
}

function CellSummary({ cell }: { cell: Api['MatrixCell'] }) {
  const formatNullable = (value: number | null, formatValue: (value: number) => string) =>
    value === null ? '—' : formatValue(value)
  const metrics = [
    [t('matrix.passRate'), `${formatNullable(cell.rate, formatPercent)} (${cell.passed}/${cell.total})`],
    [t('matrix.interval'), cell.interval ? formatPercentRange(cell.interval) : '—'],
    [t('cell.passAny'), formatNullable(cell.passAtK, formatPercent)],
    [t('cell.passAll'), formatNullable(cell.passAllK, formatPercent)],
    [t('plot.tokensPerPass'), formatNullable(cell.tokensPerSolved, formatCompactNumber)],
    [t('cell.meanDuration'), formatNullable(cell.meanDurationMs, formatDuration)],
  ]
  return <MetricList metrics={metrics} />
}

function CellRun({
  run,
  judgement,
  differences = [],
  onSetStartState,
}: Api['GradedRun'] & { onSetStartState(runId: string): void }) {
  const state = useLabStore()
  return (
    <li className="flex-row align-start cell-run">
      <div className="grow">
        <GradeSummary grade={judgement} />
        {differences.length > 0 && (
          <div className="flex-row wrap cell-run-differences">
            <span className="tag" data-tone="warning">
              {formatDifferences(differences)}
            </span>
            {differences.includes('start-state') && (
              <Button onClick={() => onSetStartState(run.id)}>{t('cell.setStartState')}</Button>
            )}
          </div>
        )}
      </div>
      <span className="flex-row">
        <span className="muted small no-shrink" title={run.id}>
          {formatUsage(run.stats.toolCalls, run.stats.totalTokens)} · {formatTimestamp(run.updatedAt)}
        </span>
        <SessionLink sessionId={run.sessionId} />
        {SIDES.map((side) => (
          <Button
            key={side}
            className="button square"
            aria-label={t(`cell.use.${side}`)}
            title={t(`cell.use.${side}`)}
            aria-pressed={state[side] === run.id}
            onClick={() => useLabStore.setState({ [side]: run.id })}
          >
            {side.toUpperCase()}
          </Button>
        ))}
      </span>
    </li>
  )
}
