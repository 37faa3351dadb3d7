import { useRef, useState } from 'react'
import { api, unwrapData } from '../api/client.ts'
import { useIsAttached } from '../api/queries.ts'
import type { Side } from '../api/types.ts'
import { formatTimestamp } from '../locale/format.ts'
import { t } from '../locale/index.ts'
import { Button } from '../ui/Button.tsx'
import { Dialog, DialogForm } from '../ui/Dialog.tsx'
import { Checkbox, SearchInput, toggleItem, useDebouncedValue } from '../ui/fields.tsx'
import { StateTag } from '../ui/labels.tsx'
import { Notice } from '../ui/Notice.tsx'
import { importFiles, recordSessions } from './importer.ts'
import { PagedList } from './PagedList.tsx'

/** The dialog that imports DSH sessions or files. With `side`, the first imported run is selected for that side. */
export function ImportDialog({ side }: { side?: Side }) {
  const isAttached = useIsAttached()
  const [selectedIds, setSelectedIds] = useState<string[]>([])
  const fileInputRef = useRef<HTMLInputElement>(null)
  const footer = (
    <>
      <Button onClick={() => fileInputRef.current?.click()}>{t('import.files')}</Button>
      <span className="muted small grow">{t('import.filesHint')}</span>
      {isAttached && (
        <Button type="submit" appearance="primary" icon="record" disabled={!selectedIds.length}>
          {selectedIds.length ? t('import.record', { n: selectedIds.length }) : t('record')}
        </Button>
      )}
    </>
  )
  return (
    <Dialog title={t('import.title')}>
      <DialogForm footer={footer} onSubmit={() => recordSessions(selectedIds, side)}>
        {isAttached ? (
          <SessionList selectedIds={selectedIds} onChange={setSelectedIds} />
        ) : (
          <Notice>{t('detached')}</Notice>
        )}
        <input
          ref={fileInputRef}
          type="file"
          multiple
          hidden
          onChange={({ target }) => target.files && importFiles(target.files, side)}
        />
      </DialogForm>
    </Dialog>
  )
}

function SessionList({ selectedIds, onChange }: { selectedIds: string[]; onChange(ids: string[]): void }) {
  const [searchInput, setSearchInput] = useState('')
  const [search] = useDebouncedValue(searchInput)

  async function fetchPage(page: { offset: number; limit: number }) {
    const { sessions, total } = await unwrapData(api.GET('/sessions', { params: { query: { search, ...page } } }))
    return { items: sessions, total }
  }

  return (
    <>
      <div className="flex-row">
        <SearchInput label={t('import.search')} value={searchInput} onChange={setSearchInput} />
      </div>
      <PagedList
        label={t('import.sessions')}
        queryKey={['sessions', search]}
        fetchPage={fetchPage}
        emptyMessage={t(search ? 'noMatch' : 'import.empty')}
      >
        {({ sessionId, title, cwd, running, updatedAt }) => (
          <Checkbox
            checked={selectedIds.includes(sessionId)}
            onChange={() => onChange(toggleItem(selectedIds, sessionId))}
          >
            <span className="list-item">
              <span className="flex-row">
                <span className="truncate grow">{title || sessionId}</span>
                {running && <StateTag state="running" />}
              </span>
              <span className="flex-row muted small">
                <code className="truncate grow" title={cwd ?? ''}>
                  {cwd}
                </code>
                <span className="no-shrink">{formatTimestamp(updatedAt)}</span>
              </span>
            </span>
          </Checkbox>
        )}
      </PagedList>
    </>
  )
}
