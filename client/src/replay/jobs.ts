import { queryOptions } from '@tanstack/react-query'
import { useEffect } from 'react'
import { api, invalidateStoreQueries, queryClient, unwrapData } from '../api/client.ts'
import { statusQuery } from '../api/queries.ts'
import type { Api } from '../api/types.ts'

export type Job = Api['Job']

const RECONNECT_DELAY_MS = 1000
export const JOBS_PER_PAGE = 20

/** Returns the query options for the page of jobs that starts at `offset`. */
export const createJobListQuery = (offset: number) =>
  queryOptions({
    queryKey: ['jobs', offset],
    queryFn: () => unwrapData(api.GET('/jobs', { params: { query: { offset, limit: JOBS_PER_PAGE } } })),
  })

/** Returns the query options for the job with ID `jobId`. */
export const createJobQuery = (jobId: string) =>
  queryOptions({
    queryKey: ['job', jobId],
    queryFn: () => unwrapData(api.GET('/jobs/{job_id}', { params: { path: { job_id: jobId } } })),
  })

/**
 * The last event of each job. The query cache cannot serve this purpose, because a fetch may update it before the event
 * arrives.
 */
const lastEventByJobId = new Map<string, { state: Job['state']; runCount: number }>()

/** Writes `job` to the query cache, and invalidates the queries that its state change or new runs make stale. */
export function applyJobEvent(job: Job) {
  const previous = lastEventByJobId.get(job.id)
  const runCount = job.trials.filter((trial) => trial.runId).length
  lastEventByJobId.set(job.id, { state: job.state, runCount })
  queryClient.setQueryData(createJobQuery(job.id).queryKey, job)
  queryClient.setQueriesData<Api['JobList']>(
    { queryKey: ['jobs'] },
    (list) => list && { ...list, jobs: list.jobs.map((listedJob) => (listedJob.id === job.id ? job : listedJob)) },
  )
  // Invalidation also discards any in-flight response that predates this event.
  if (previous?.state !== job.state)
    queryClient.invalidateQueries({ predicate: ({ queryKey }) => /^jobs?$/.test(`${queryKey[0]}`) })
  if ((previous?.runCount ?? 0) !== runCount) invalidateStoreQueries()
}

/** Applies server-sent job events until the stream ends or `signal` is aborted. */
export async function readJobEvents(signal: AbortSignal) {
  const stream = await unwrapData(api.GET('/events', { parseAs: 'stream', signal }))
  // Refetch to include the changes that occurred while the stream was disconnected.
  queryClient.invalidateQueries({ predicate: ({ queryKey, state }) => queryKey[0] !== 'store' || state.error !== null })
  const reader = (stream as ReadableStream<BufferSource>).pipeThrough(new TextDecoderStream()).getReader()
  let partialLine = ''
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (partialLine + chunk.value).split('\n')
    partialLine = lines.pop() ?? ''
    for (const line of lines) if (line.startsWith('data: ')) applyJobEvent(JSON.parse(line.slice('data: '.length)))
  }
}

/**
 * Subscribes to job events while the component is mounted. A disconnect also refetches the server status, which is how
 * the page detects an outage.
 */
export function useJobEvents() {
  useEffect(() => {
    const controller = new AbortController()
    async function runReconnectLoop() {
      while (!controller.signal.aborted) {
        await readJobEvents(controller.signal).catch(() => {})
        await queryClient.prefetchQuery(statusQuery)
        await new Promise((resolve) => setTimeout(resolve, RECONNECT_DELAY_MS))
      }
    }
    runReconnectLoop()
    return () => controller.abort()
  }, [])
}
