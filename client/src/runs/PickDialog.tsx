import { useQuery } from '@tanstack/react-query'
import { useState } from 'react'
import { api, unwrapData } from '../api/client.ts'
import { createRunQuery } from '../api/queries.ts'
import type { Api, Side } from '../api/types.ts'
import { EndReasonTag, getRunTitle } from '../compare/RunCard.tsx'
import { formatTimestamp, formatUsage } from '../locale/format.ts'
import { t } from '../locale/index.ts'
import { openDialog, selectRuns, useLabStore } from '../state.ts'
import { Button } from '../ui/Button.tsx'
import { Dialog, DialogForm } from '../ui/Dialog.tsx'
import { Checkbox, SearchInput, useDebouncedValue } from '../ui/fields.tsx'
import { SideBadge, VariantName } from '../ui/labels.tsx'
import { PagedList } from './PagedList.tsx'

/** The dialog that selects a stored run for one `side` of the comparison. */
export function PickDialog({ side }: { side: Side }) {
  const otherRunId = useLabStore((state) => state[side === 'a' ? 'b' : 'a'])
  const otherRun = useQuery({ ...createRunQuery(otherRunId ?? ''), enabled: otherRunId !== null }).data
  const [sameTask, setSameTask] = useState(false)
  const [searchInput, setSearchInput] = useState('')
  const [search] = useDebouncedValue(searchInput)
  const filter = { search, taskKey: sameTask ? otherRun?.taskKey : undefined }

  async function fetchPage(page: { offset: number; limit: number }) {
    const runList = await unwrapData(api.GET('/runs', { params: { query: { ...filter, ...page } } }))
    return { ...runList, items: runList.runs }
  }

  return (
    <Dialog title={t(`pick.${side}`)}>
      <DialogForm
        footer={
          <Button icon="plus" onClick={() => openDialog({ kind: 'import', side })}>
            {t('import')}
          </Button>
        }
      >
        <div className="flex-row">
          <SearchInput label={t('pick.search')} value={searchInput} onChange={setSearchInput} />
          {otherRun && (
            <Checkbox checked={sameTask} onChange={setSameTask}>
              {t('pick.sameTask')}
            </Checkbox>
          )}
        </div>
        <PagedList
          label={t('pick.runs')}
          queryKey={['store', 'runs', filter]}
          fetchPage={fetchPage}
          emptyMessage={t(search ? 'noMatch' : 'pick.empty')}
        >
          {(run) => <RunItem run={run} onSelect={() => selectRuns([run.id], side)} />}
        </PagedList>
      </DialogForm>
    </Dialog>
  )
}

function RunItem({ run, onSelect }: { run: Api['RunSummary']; onSelect(): void }) {
  const selectedSide = useLabStore(({ a, b }) => (a === run.id ? 'a' : b === run.id ? 'b' : null))
  return (
    <button type="button" className="list-item" title={run.id} onClick={onSelect}>
      <span className="flex-row">
        {selectedSide && <SideBadge side={selectedSide} />}
        <span className="truncate grow">{getRunTitle(run)}</span>
        {run.superseded && <span className="tag">{t('run.superseded')}</span>}
        {run.replay && <span className="tag">{t(`run.${run.replay.kind}`)}</span>}
        <EndReasonTag reason={run.endReason} />
      </span>
      <span className="flex-row muted small">
        <span className="flex-row grow">
          <VariantName variant={run.variant} />
        </span>
        <span className="no-shrink">
          {formatUsage(run.stats.toolCalls, run.stats.totalTokens)} · {formatTimestamp(run.updatedAt)}
        </span>
      </span>
    </button>
  )
}
