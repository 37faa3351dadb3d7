// Queries whose key starts with `store` are invalidated after every change to the store.
import { queryOptions, useQuery } from '@tanstack/react-query'
import { api, unwrapData } from './client.ts'

const POLL_INTERVAL_MS = 2000

/** Query options for the server status. Polls while the server is unavailable. */
export const statusQuery = queryOptions({
  queryKey: ['status'],
  queryFn: () => unwrapData(api.GET('/status')),
  refetchInterval: (query) => query.state.errorUpdatedAt > query.state.dataUpdatedAt && POLL_INTERVAL_MS,
})

/** Returns whether a DSH host is attached to the server. */
export const useIsAttached = () => useQuery({ ...statusQuery, staleTime: Infinity }).data?.attached ?? false

/** Returns the query options for the run with ID `runId`. */
export const createRunQuery = (runId: string) =>
  queryOptions({
    queryKey: ['store', 'run', runId],
    queryFn: () => unwrapData(api.GET('/runs/{run_id}', { params: { path: { run_id: runId } } })),
  })

/** Returns the query options for the check results of the run with ID `runId`. */
export const createGradeQuery = (runId: string) =>
  queryOptions({
    queryKey: ['store', 'grade', runId],
    queryFn: () => unwrapData(api.GET('/check', { params: { query: { run: runId } } })),
    refetchInterval: (query) => getCommandPollInterval(query.state.data ? [query.state.data] : []),
  })

/**
 * Returns the poll interval in milliseconds while a command check in `grades` has no result, otherwise `false`. Saving
 * checks starts their commands in the background, and no event signals their completion.
 */
export const getCommandPollInterval = (grades: { fault: unknown; results: { type: string; status: string }[] }[]) =>
  grades.some(
    ({ fault, results }) =>
      !fault && results.some((result) => result.type === 'command' && result.status === 'could-not-run'),
  ) && POLL_INTERVAL_MS
