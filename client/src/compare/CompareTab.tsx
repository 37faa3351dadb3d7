import { useQuery } from '@tanstack/react-query'
import { api, unwrapData } from '../api/client.ts'
import { useIsAttached } from '../api/queries.ts'
import { t } from '../locale/index.ts'
import { createJobQuery } from '../replay/jobs.ts'
import { openDialog, showComparison, useLabStore } from '../state.ts'
import { Button, IconButton } from '../ui/Button.tsx'
import { EmptyState, QueryResult } from '../ui/Notice.tsx'
import { ComparisonView } from './ComparisonView.tsx'
import { RunPicker } from './RunPicker.tsx'
import type { DetailSource } from './source.ts'

/** The Compare tab: two run pickers and the comparison of the selected runs. */
export function CompareTab() {
  const a = useLabStore((state) => state.a)
  const b = useLabStore((state) => state.b)
  return (
    <>
      <div className="run-pickers">
        <RunPicker side="a" runId={a} />
        <IconButton icon="swap" label={t('swap')} disabled={!a && !b} onClick={() => showComparison(b, a)} />
        <RunPicker side="b" runId={b} />
      </div>
      {a && b ? (
        <LiveComparison key={`${a} ${b}`} a={a} b={b} />
      ) : a ? (
        <CandidateEmptyState a={a} />
      ) : (
        <BaselineEmptyState />
      )}
    </>
  )
}

function LiveComparison({ a, b }: { a: string; b: string }) {
  const isAttached = useIsAttached()
  const queryKey = ['store', 'compare', a, b]
  const query = useQuery({
    queryKey,
    queryFn: () => unwrapData(api.GET('/compare', { params: { query: { a, b } } })),
  })
  const source: DetailSource = {
    queryKey,
    hasRaw: true,
    fetchRow(rowIndex, raw) {
      const row = query.data?.rows[rowIndex]
      return unwrapData(
        api.GET('/compare/row', { params: { query: { a, b, aIndex: row?.a?.index, bIndex: row?.b?.index, raw } } }),
      )
    },
    fetchFile: (path) => unwrapData(api.GET('/compare/file', { params: { query: { a, b, path } } })),
    onReplayFrom: isAttached ? (fromCall) => openDialog({ kind: 'replay', target: { run: a, fromCall } }) : undefined,
  }
  return (
    <QueryResult query={query}>
      {(comparison) => <ComparisonView comparison={comparison} source={source} />}
    </QueryResult>
  )
}

function BaselineEmptyState() {
  const isAttached = useIsAttached()
  return (
    <EmptyState
      title={t('emptyBaseline.title')}
      hint={t(isAttached ? 'emptyBaseline.hint' : 'emptyBaseline.hintDetached')}
    >
      <Button appearance="primary" icon="plus" onClick={() => openDialog({ kind: 'import', side: 'a' })}>
        {t('import.session')}
      </Button>
    </EmptyState>
  )
}

function CandidateEmptyState({ a }: { a: string }) {
  const isAttached = useIsAttached()
  const watchedJobId = useLabStore((state) => state.watched)
  const job = useQuery({ ...createJobQuery(watchedJobId ?? ''), enabled: watchedJobId !== null }).data
  if (job?.state === 'running') return null
  return (
    <EmptyState title={t('emptyCandidate.title')} hint={t(isAttached ? 'emptyCandidate.hint' : 'detached')}>
      {isAttached && (
        <Button appearance="primary" icon="play" onClick={() => openDialog({ kind: 'replay', target: { run: a } })}>
          {t('emptyCandidate.replay')}
        </Button>
      )}
      <Button onClick={() => openDialog({ kind: 'pick', side: 'b' })}>{t('emptyCandidate.pick')}</Button>
    </EmptyState>
  )
}
