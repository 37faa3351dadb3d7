import assert from 'node:assert/strict'
import { afterEach, type TestContext, test } from 'node:test'
import { api, configureApi, queryClient, unwrapData } from '../src/api/client.ts'
import { getCommandPollInterval } from '../src/api/queries.ts'
import { setLanguage } from '../src/locale/index.ts'

const createErrorResponse = (code: string, message: string) =>
  Response.json({ error: { code, message, remedy: 'Retry.' } }, { status: 503 })

/** Makes `fetch` return `responses` in order and then reject. Returns the array of received requests. */
function mockFetch(context: TestContext, ...responses: Response[]) {
  const requests: Request[] = []
  context.mock.method(globalThis, 'fetch', async (request: Request) => {
    requests.push(request)
    return responses.shift() ?? Promise.reject(new TypeError('fetch failed'))
  })
  configureApi(new URL('http://127.0.0.1/api'), 'test-token')
  return requests
}

afterEach(() => {
  setLanguage('en')
  queryClient.clear()
})

test('every request has the header of the active language', async (context) => {
  const requests = mockFetch(context, Response.json({}), Response.json({}), new Response(''))
  await api.GET('/status')
  setLanguage('zh-CN')
  await api.POST('/jobs', { body: {} })
  await api.GET('/events', { parseAs: 'stream' })
  assert.deepEqual(
    requests.map((request) => request.headers.get('X-Agent-Lab-Language')),
    ['en', 'zh', 'zh'],
  )
})

test('cached responses are discarded only when the language changes', () => {
  queryClient.setQueryData(['check-types'], 'English')
  setLanguage('en-GB')
  assert.equal(queryClient.getQueryData(['check-types']), 'English')
  setLanguage('zh')
  assert.equal(queryClient.getQueryData(['check-types']), undefined)
})

test('a GET request is retried while the server is starting', async (context) => {
  const requests = mockFetch(context, createErrorResponse('starting', 'Starting.'), Response.json({ attached: true }))
  assert.deepEqual(await unwrapData(api.GET('/status')), { attached: true })
  assert.deepEqual(
    requests.map((request) => request.headers.get('Authorization')),
    ['Bearer test-token', 'Bearer test-token'],
  )
})

test('a POST request is not retried', async (context) => {
  const requests = mockFetch(context, createErrorResponse('starting', 'Starting.'))
  await assert.rejects(api.POST('/jobs', { body: {} }), { message: 'Starting.', remedy: 'Retry.' })
  assert.equal(requests.length, 1)
})

test('a network error or a non-JSON error response is reported as unreachable', async (context) => {
  mockFetch(context, new Response('Bad Gateway', { status: 502 }))
  await assert.rejects(api.GET('/status'), { message: 'Agent Lab cannot be reached.' })
  await assert.rejects(api.GET('/status'), { message: 'Agent Lab cannot be reached.' })
})

test('getCommandPollInterval polls only for a pending command in a run without a fault', () => {
  const getInterval = (type: string, status: string, fault: unknown = null) =>
    getCommandPollInterval([{ fault, results: [{ type, status }] }])
  assert.equal(getInterval('command', 'could-not-run'), 2000)
  assert.equal(getInterval('command', 'failed'), false)
  assert.equal(getInterval('file-exists', 'could-not-run'), false)
  assert.equal(getInterval('command', 'could-not-run', { cause: 'Timeout' }), false)
})
