import { useMutation, useQuery } from '@tanstack/react-query'
import { useState } from 'react'
import { api, invalidateStoreQueries, unwrapData } from '../api/client.ts'
import type { Api } from '../api/types.ts'
import { formatTimestamp } from '../locale/format.ts'
import { t, translateName } from '../locale/index.ts'
import { closeDialog, usePersistedState } from '../state.ts'
import { Button } from '../ui/Button.tsx'
import { Dialog, DialogForm } from '../ui/Dialog.tsx'
import { Field } from '../ui/fields.tsx'
import { ErrorNotice, QueryResult, StoreProblems } from '../ui/Notice.tsx'
import { stripProvider } from '../variants.ts'
import { CheckCard } from './CheckCard.tsx'
import { CheckPreview } from './CheckPreview.tsx'
import { CheckSuggestions } from './CheckSuggestions.tsx'
import { type CheckDraft, type CheckTypes, checkTypesQuery, convertDraftToChecks, createCheckDraft } from './schema.ts'

/** The editor for the checks of the task `taskKey`. `run` is the ID of the initial preview run. */
export function ChecksDialog({ taskKey, run, title }: { taskKey: string; run: string; title: string }) {
  const typesQuery = useQuery(checkTypesQuery)
  const checksQuery = useQuery({
    queryKey: ['store', 'checks', taskKey],
    queryFn: () => unwrapData(api.GET('/tasks/{task_key}/checks', { params: { path: { task_key: taskKey } } })),
  })
  return (
    <Dialog title={t('checks.title')} subtitle={title} size="wide">
      <QueryResult query={typesQuery}>
        {(types) => (
          <QueryResult query={checksQuery}>
            {(saved) => <ChecksEditor saved={saved} types={types} initialRunId={run} />}
          </QueryResult>
        )}
      </QueryResult>
    </Dialog>
  )
}

function ChecksEditor({
  saved,
  types,
  initialRunId,
}: {
  saved: Api['TaskChecks']
  types: CheckTypes
  initialRunId: string
}) {
  // The draft stores its base revision, so that saving cannot overwrite a concurrent edit.
  const initialDraft = { name: saved.name ?? '', checks: saved.checks as CheckDraft[], revision: saved.revision }
  const [draft, setDraft] = usePersistedState(`checks ${saved.taskKey}`, initialDraft)
  const [runId, setRunId] = useState(initialRunId)
  const setChecks = (checks: CheckDraft[]) => setDraft({ ...draft, checks })
  const addCheck = (check: CheckDraft) => setChecks([...draft.checks, check])
  const checks = draft.checks.flatMap((check) => convertDraftToChecks(check, types))
  const saveMutation = useMutation({
    async mutationFn() {
      const params = { path: { task_key: saved.taskKey } }
      const { revision } = await unwrapData(
        api.PUT('/tasks/{task_key}/checks', { params, body: { checks, revision: draft.revision } }),
      )
      setDraft({ ...draft, revision })
      if (draft.name !== initialDraft.name)
        await api.PUT('/tasks/{task_key}/name', { params, body: { name: draft.name } })
    },
    onSuccess() {
      closeDialog()
      setDraft(undefined)
    },
    onSettled: () => void invalidateStoreQueries(),
  })
  function handleDiscard() {
    setDraft(undefined)
    saveMutation.reset()
  }
  const footer = (
    <>
      <div className="grow">
        <ErrorNotice error={saveMutation.error} />
      </div>
      <Button disabled={draft === initialDraft} onClick={handleDiscard}>
        {t('checks.discard')}
      </Button>
      <Button type="submit" appearance="primary" disabled={saveMutation.isPending}>
        {t('checks.save')}
      </Button>
    </>
  )
  return (
    <DialogForm footer={footer} onSubmit={saveMutation.mutate}>
      <StoreProblems problems={saved.problem ? [saved.problem] : []} />
      <div className="editor">
        <div className="stack">
          <Field label={t('checks.taskName')}>
            <input
              maxLength={200}
              placeholder={t('checks.taskNameHint')}
              value={draft.name}
              onChange={({ target }) => setDraft({ ...draft, name: target.value })}
            />
          </Field>
          {draft.checks.map((check, index) => (
            <CheckCard
              key={index}
              check={check}
              schema={types[check.type]}
              onChange={(nextCheck) => setChecks(draft.checks.with(index, nextCheck))}
              onRemove={() => setChecks(draft.checks.toSpliced(index, 1))}
            />
          ))}
          <CheckTypePicker types={types} onAdd={addCheck} />
        </div>
        <aside className="stack">
          <PreviewRunSelect taskKey={saved.taskKey} runId={runId} onChange={setRunId} />
          <CheckPreview runId={runId} checks={checks} />
          <CheckSuggestions runId={runId} checks={checks} onAdd={addCheck} />
        </aside>
      </div>
    </DialogForm>
  )
}

function CheckTypePicker({ types, onAdd }: { types: CheckTypes; onAdd(check: CheckDraft): void }) {
  const [type, setType] = useState('file-contains')
  return (
    <div className="flex-row">
      <select
        className="grow"
        aria-label={t('checks.type')}
        value={type}
        onChange={({ target }) => setType(target.value)}
      >
        {Object.keys(types).map((typeName) => (
          <option key={typeName} value={typeName}>
            {translateName('check', typeName)}
          </option>
        ))}
      </select>
      <Button icon="plus" onClick={() => onAdd(createCheckDraft(type))}>
        {t('checks.addOne')}
      </Button>
    </div>
  )
}

function PreviewRunSelect({
  taskKey,
  runId,
  onChange,
}: {
  taskKey: string
  runId: string
  onChange(runId: string): void
}) {
  const { data } = useQuery({
    queryKey: ['store', 'task-runs', taskKey],
    queryFn: () => unwrapData(api.GET('/runs', { params: { query: { taskKey } } })),
  })
  const runs = data?.runs ?? []
  return (
    <Field label={t('checks.previewRun')}>
      <select value={runId} onChange={({ target }) => onChange(target.value)}>
        {!runs.some(({ id }) => id === runId) && <option>{runId}</option>}
        {runs.map(({ id, variant, updatedAt }) => (
          <option key={id} value={id}>
            {stripProvider(variant)} · {formatTimestamp(updatedAt)}
          </option>
        ))}
      </select>
    </Field>
  )
}
