import { useMutation } from '@tanstack/react-query'
import { useState } from 'react'
import { api, invalidateStoreQueries, unwrapData } from '../api/client.ts'
import { formatTimestamp } from '../locale/format.ts'
import { t } from '../locale/index.ts'
import { getTaskTitle } from '../matrix/HeatMap.tsx'
import { closeDialog } from '../state.ts'
import { Button } from '../ui/Button.tsx'
import { Dialog, DialogForm } from '../ui/Dialog.tsx'
import { SearchInput, useDebouncedValue } from '../ui/fields.tsx'
import { ErrorNotice } from '../ui/Notice.tsx'
import { PagedList } from './PagedList.tsx'

/** The dialog that moves the run with ID `run` from the task `taskKey` to another task. */
export function MoveDialog({ run, taskKey, title }: { run: string; taskKey: string; title: string }) {
  const [selectedTaskKey, setSelectedTaskKey] = useState(taskKey)
  const [searchInput, setSearchInput] = useState('')
  const [search] = useDebouncedValue(searchInput)
  const moveMutation = useMutation({
    mutationFn: () =>
      api.PUT('/runs/{run_id}/task', { params: { path: { run_id: run } }, body: { taskKey: selectedTaskKey } }),
    onSuccess() {
      closeDialog()
      return invalidateStoreQueries()
    },
  })

  async function fetchPage(page: { offset: number; limit: number }) {
    const matrix = await unwrapData(api.GET('/matrix', { params: { query: { search, ...page } } }))
    return { ...matrix, items: matrix.tasks }
  }

  const footer = (
    <>
      <span className="muted small grow">{t('move.hint')}</span>
      <Button onClick={closeDialog}>{t('cancel')}</Button>
      <Button type="submit" appearance="primary" disabled={selectedTaskKey === taskKey || moveMutation.isPending}>
        {t('move')}
      </Button>
    </>
  )
  return (
    <Dialog title={t('move.title')} subtitle={title}>
      <DialogForm footer={footer} onSubmit={moveMutation.mutate}>
        <div className="flex-row">
          <SearchInput label={t('matrix.search')} value={searchInput} onChange={setSearchInput} />
        </div>
        <ErrorNotice error={moveMutation.error} />
        <PagedList
          label={t('fill.tasks')}
          queryKey={['store', 'tasks', search]}
          fetchPage={fetchPage}
          emptyMessage={t('noMatch')}
        >
          {(task) => (
            <label className="option-label" title={task.prompt}>
              <input
                type="radio"
                name="task"
                checked={task.key === selectedTaskKey}
                onChange={() => setSelectedTaskKey(task.key)}
              />
              <span className="list-item">
                <span className="flex-row">
                  <span className="truncate grow">{getTaskTitle(task)}</span>
                  {task.key === taskKey && <span className="tag">{t('move.current')}</span>}
                </span>
                <span className="muted small">
                  {t('checks.count', { n: task.checks })} · {formatTimestamp(task.updatedAt)}
                </span>
              </span>
            </label>
          )}
        </PagedList>
      </DialogForm>
    </Dialog>
  )
}
