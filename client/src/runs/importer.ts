import { create } from 'zustand'
import { ApiError, api, invalidateStoreQueries, unwrapData } from '../api/client.ts'
import type { Api, Side } from '../api/types.ts'
import { t, useLanguage } from '../locale/index.ts'
import { closeDialog, selectRuns } from '../state.ts'

/**
 * Returns the import progress. It is global state, because a session menu can start an import before the page mounts.
 */
export const useImportStore = create(() => ({ busy: false, failures: [] as string[], notes: [] as string[] }))

/** Clears the errors and notes of the latest import. */
export const dismissImport = () => useImportStore.setState(useImportStore.getInitialState())

// These messages cannot be refetched in another language without repeating the import.
useLanguage.subscribe(() => useImportStore.setState({ failures: [], notes: [] }))

/** Imports `sources` sequentially. A failure in one source does not prevent the others from being imported. */
async function importSources(sources: (() => Promise<Api['ImportResult']>)[], side?: Side) {
  closeDialog()
  useImportStore.setState({ busy: true, failures: [], notes: [] })
  const runIds: string[] = []
  const failures: string[] = []
  const notes: string[] = []
  for (const importSource of sources) {
    try {
      const imported = await importSource()
      runIds.push(...imported.runs.map((run) => run.id))
      failures.push(...imported.problems.map(({ file, cause }) => t('import.problem', { file, cause })))
      notes.push(...imported.notes)
    } catch (error) {
      failures.push(error instanceof ApiError ? `${error.message} ${error.remedy}` : String(error))
    }
  }
  useImportStore.setState({ busy: false, failures, notes })
  selectRuns([...new Set(runIds)], side)
  await invalidateStoreQueries()
}

/** Imports the DSH sessions `sessionIds` and selects the resulting runs, for `side` if it is set. */
export const recordSessions = (sessionIds: string[], side?: Side) =>
  importSources(
    sessionIds.map((id) => () => unwrapData(api.POST('/sessions/record', { body: { sessionIds: [id] } }))),
    side,
  )

const uploadFile = (file: File) =>
  api.POST('/import', {
    params: { query: { name: file.name } },
    body: file,
    bodySerializer: () => file,
    headers: { 'Content-Type': 'application/octet-stream' },
  })

/** Uploads `files` and selects the resulting runs, for `side` if it is set. */
export const importFiles = (files: FileList, side?: Side) =>
  importSources(
    [...files].map((file) => () => unwrapData(uploadFile(file))),
    side,
  )
