import assert from 'node:assert/strict'
import { once } from 'node:events'
import { createServer, get } from 'node:http'
import { text } from 'node:stream/consumers'
import { test } from 'node:test'
import { ShimError } from '../../host/messages.mjs'
import { registerProxyRoute } from '../../host/proxy.mjs'

async function startServer(t, handler) {
  const server = createServer(handler).listen(0, '127.0.0.1')
  t.after(() => server.close().closeAllConnections())
  await once(server, 'listening')
  return server
}

async function echoRequest(req, res) {
  const { method, url, headers } = req
  res.writeHead(201, { 'x-upstream': 'yes' }).end(JSON.stringify({ method, url, headers, body: await text(req) }))
}

async function startProxy(t, { handleUpstream = echoRequest, rejectionStatus, waitForStartup = () => {} } = {}) {
  const upstream = await startServer(t, handleUpstream)
  const { port } = upstream.address()
  const register = t.mock.fn()
  registerProxyRoute(
    { connection: { requestRejection: () => rejectionStatus }, webServer: { register } },
    {
      token: 'sidecar-token',
      async waitUntilReady() {
        await waitForStartup()
        return { port }
      },
    },
  )
  const [route] = register.mock.calls[0].arguments
  const server = await startServer(t, route.handler)
  return { route, server, upstream, url: `http://127.0.0.1:${server.address().port}/agent-lab` }
}

test('the method, encoded path, query, body and response pass through unchanged', async (t) => {
  const { route, url } = await startProxy(t)
  assert.deepEqual([route.kind, route.path], ['prefix', '/agent-lab'])
  const response = await fetch(`${url}/runs/a%2Fb?query=x%20y`, { method: 'PUT', body: '中文' })
  assert.deepEqual([response.status, response.headers.get('x-upstream')], [201, 'yes'])
  const received = await response.json()
  assert.deepEqual([received.method, received.url, received.body], ['PUT', '/agent-lab/runs/a%2Fb?query=x%20y', '中文'])
})

test('only allowlisted headers are forwarded, with the sidecar token as authorization', async (t) => {
  const { url, upstream } = await startProxy(t)
  const headers = {
    accept: 'text/plain',
    'content-type': 'application/json',
    cookie: 'dsh=1',
    authorization: 'other',
    'x-agent-lab-language': 'zh',
  }
  const response = await fetch(url, { method: 'POST', body: '{}', headers })
  assert.deepEqual((await response.json()).headers, {
    accept: 'text/plain',
    authorization: 'Bearer sidecar-token',
    connection: 'keep-alive',
    'content-length': '2',
    'content-type': 'application/json',
    host: `127.0.0.1:${upstream.address().port}`,
    'x-agent-lab-language': 'zh',
  })
})

for (const rejectionStatus of [401, 403])
  test(`a request that DSH rejects with ${rejectionStatus} does not reach the sidecar`, async (t) => {
    const handleUpstream = t.mock.fn(echoRequest)
    const response = await fetch((await startProxy(t, { handleUpstream, rejectionStatus })).url)
    assert.deepEqual([response.status, (await response.json()).error.code], [rejectionStatus, 'forbidden'])
    assert.equal(handleUpstream.mock.callCount(), 0)
  })

for (const [language, expectedMessage, expectedRemedy] of [
  [undefined, 'Agent Lab cannot start: failed', /^Run `agent-lab install`/],
  ['fr', 'Agent Lab cannot start: failed', /^Run `agent-lab install`/],
  ['zh', 'Agent Lab 无法启动：failed', /^请用 Python/],
])
  test(`a startup error becomes a 503 with its codes and remedy in language ${language}`, async (t) => {
    const startupError = new ShimError('shim.startup-failed', { reason: 'failed' }, 'sidecar-down')
    const { url } = await startProxy(t, { waitForStartup: () => Promise.reject(startupError) })
    const response = await fetch(url, { headers: language && { 'x-agent-lab-language': language } })
    const { remedy, ...error } = (await response.json()).error
    assert.equal(response.status, 503)
    assert.deepEqual(error, {
      code: 'sidecar-down',
      message: expectedMessage,
      messageCode: 'shim.startup-failed',
      parameters: { reason: 'failed' },
    })
    assert.match(remedy, expectedRemedy)
  })

test('an unexpected error becomes a 503 with a message code', async (t) => {
  const response = await fetch((await startProxy(t, { waitForStartup: () => Promise.reject(new Error('failed')) })).url)
  const { code, messageCode, parameters } = (await response.json()).error
  assert.deepEqual(
    [response.status, code, messageCode, parameters],
    [503, 'error', 'shim.unexpected-error', { reason: 'failed' }],
  )
})

test('an upstream connection reset becomes a 503', async (t) => {
  const response = await fetch((await startProxy(t, { handleUpstream: (req) => req.socket.destroy() })).url)
  assert.deepEqual([response.status, (await response.json()).error.code], [503, 'starting'])
})

test('a response is streamed, and a client disconnect closes it upstream', { timeout: 5000 }, async (t) => {
  const upstreamClosed = Promise.withResolvers()
  const handleUpstream = (_, res) => res.once('close', upstreamClosed.resolve).write('first chunk')
  const [response] = await once(get((await startProxy(t, { handleUpstream })).url), 'response')
  assert.equal(String(await once(response, 'data')), 'first chunk')
  response.destroy()
  await upstreamClosed.promise
})

test('a client that disconnects during sidecar startup opens no upstream connection', async (t) => {
  const startup = Promise.withResolvers()
  const { url, server, upstream } = await startProxy(t, { waitForStartup: () => startup.promise })
  const onConnection = t.mock.fn()
  upstream.on('connection', onConnection)
  const abortedRequest = get(url).on('error', () => {})
  const [, res] = await once(server, 'request')
  abortedRequest.destroy()
  await once(res, 'close')
  startup.resolve()
  await (await fetch(url)).text()
  assert.equal(onConnection.mock.callCount(), 1, 'Expected a connection for the second request only')
})
