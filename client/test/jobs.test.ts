import assert from 'node:assert/strict'
import { afterEach, test } from 'node:test'
import { configureApi, queryClient } from '../src/api/client.ts'
import { applyJobEvent, type Job, readJobEvents } from '../src/replay/jobs.ts'

const STORE_KEY = ['store', 'matrix']
const LIST_KEY = ['jobs', 0]

const createJob = (id: string, state: Job['state'], runIds: (string | null)[] = [null]) =>
  ({ id, title: '回放', state, trials: runIds.map((runId) => ({ runId })) }) as Job
const isInvalidated = (queryKey: unknown[]) => queryClient.getQueryState(queryKey)?.isInvalidated

/** Applies `job` to a fresh cache and returns which queries were invalidated. */
function getInvalidations(job: Job) {
  queryClient.setQueryData(STORE_KEY, {})
  queryClient.setQueryData(LIST_KEY, { jobs: [], total: 0 })
  applyJobEvent(job)
  return { jobs: isInvalidated(LIST_KEY), store: isInvalidated(STORE_KEY) }
}

afterEach(() => queryClient.clear())

test('applyJobEvent updates the job query and the matching list entry', () => {
  const otherJob = createJob('other', 'running')
  const finishedJob = createJob('listed', 'finished')
  queryClient.setQueryData(LIST_KEY, { jobs: [otherJob, createJob('listed', 'running')], total: 2 })
  applyJobEvent(finishedJob)
  assert.deepEqual(queryClient.getQueryData(['job', 'listed']), finishedJob)
  assert.deepEqual(queryClient.getQueryData(LIST_KEY), { jobs: [otherJob, finishedJob], total: 2 })
})

test('applyJobEvent invalidates job queries on a state change and store queries on a new run', () => {
  assert.deepEqual(getInvalidations(createJob('job', 'running')), { jobs: true, store: false })
  assert.deepEqual(getInvalidations(createJob('job', 'running')), { jobs: false, store: false })
  assert.deepEqual(getInvalidations(createJob('job', 'running', ['run-1'])), { jobs: false, store: true })
  assert.deepEqual(getInvalidations(createJob('job', 'finished', ['run-1'])), { jobs: true, store: false })
})

test('applyJobEvent detects a change that a fetch has already written to the cache', () => {
  applyJobEvent(createJob('fetched', 'running'))
  const finishedJob = createJob('fetched', 'finished', ['run-1'])
  queryClient.setQueryData(['job', 'fetched'], finishedJob)
  assert.deepEqual(getInvalidations(finishedJob), { jobs: true, store: true })
})

test('readJobEvents parses events split at any byte and ignores comment lines', async (context) => {
  const jobs = [createJob('first', 'running'), createJob('second', 'cancelled')]
  const bytes = new TextEncoder().encode(jobs.map((job) => `: ping\n\ndata: ${JSON.stringify(job)}\n\n`).join(''))
  const stream = new ReadableStream({
    start(controller) {
      for (const byte of bytes) controller.enqueue(Uint8Array.of(byte))
      controller.close()
    },
  })
  context.mock.method(globalThis, 'fetch', async () => new Response(stream))
  configureApi(new URL('http://127.0.0.1/api'))
  queryClient.setQueryData(['status'], {})
  queryClient.setQueryData(STORE_KEY, {})

  await readJobEvents(new AbortController().signal)

  assert.deepEqual(
    jobs.map(({ id }) => queryClient.getQueryData(['job', id])),
    jobs,
  )
  assert.deepEqual([isInvalidated(['status']), isInvalidated(STORE_KEY)], [true, false])
})
