import { keepPreviousData, useMutation, useQuery } from '@tanstack/react-query'
import { api, unwrapData } from '../api/client.ts'
import { useIsAttached } from '../api/queries.ts'
import type { Check } from '../api/types.ts'
import { t } from '../locale/index.ts'
import { Button } from '../ui/Button.tsx'
import { useDebouncedValue } from '../ui/fields.tsx'
import { StateTag } from '../ui/labels.tsx'
import { ErrorNotice, Notice, Spinner } from '../ui/Notice.tsx'
import { CheckResults } from './CheckResults.tsx'

/** The results of evaluating unsaved `checks` on the run `runId`. */
export function CheckPreview({ runId, checks }: { runId: string; checks: Check[] }) {
  const isAttached = useIsAttached()
  const [debouncedChecks] = useDebouncedValue(checks)
  const request = { params: { path: { run_id: runId } }, body: { checks: debouncedChecks } }
  const { data, error, refetch } = useQuery({
    queryKey: ['store', 'preview', runId, debouncedChecks],
    queryFn: () => unwrapData(api.POST('/runs/{run_id}/preview', request)),
    placeholderData: keepPreviousData,
  })
  const commandsMutation = useMutation({
    mutationFn: () => api.POST('/runs/{run_id}/commands', request),
    onSuccess: () => refetch(),
  })
  if (error) return <ErrorNotice error={error} />
  if (!data) return <Spinner />
  const hasPendingCommands = data.judgement.results.some(
    ({ type, status }) => type === 'command' && status === 'could-not-run',
  )
  return (
    <section className="stack" aria-label={t('checks.preview')}>
      <div className="flex-row">
        <h4 className="grow">{t('checks.preview')}</h4>
        {isAttached && hasPendingCommands && (
          <Button icon="play" disabled={commandsMutation.isPending} onClick={() => commandsMutation.mutate()}>
            {t(commandsMutation.isPending ? 'state.running' : 'checks.runCommands')}
          </Button>
        )}
        <StateTag state={data.judgement.status} unchecked={data.judgement.unchecked} />
      </div>
      <ErrorNotice error={commandsMutation.error} />
      <CheckResults grade={data.judgement} />
      {data.idle.status === 'passed' && debouncedChecks.length > 0 && (
        <Notice tone="warning">{t('checks.idlePasses')}</Notice>
      )}
    </section>
  )
}
