import assert from 'node:assert/strict'
import { PassThrough } from 'node:stream'
import { test } from 'node:test'
import { setImmediate as flushEvents } from 'node:timers/promises'
import { RpcConnection } from '../../host/rpc.mjs'

function createConnection(methods = {}) {
  const input = new PassThrough()
  const output = new PassThrough({ encoding: 'utf8' })
  async function readMessages() {
    await flushEvents()
    return (output.read() ?? '')
      .split('\n')
      .slice(0, -1)
      .map((line) => JSON.parse(line))
  }
  return { connection: new RpcConnection(input, output, methods), input, output, readMessages }
}

test('requests have increasing ids and notifications have none', async () => {
  const { connection, readMessages } = createConnection()
  connection.request('first', { text: 'a\nb' })
  connection.notify('event', { count: 1 })
  connection.request('second', {})
  assert.deepEqual(await readMessages(), [
    { jsonrpc: '2.0', id: 1, method: 'first', params: { text: 'a\nb' } },
    { jsonrpc: '2.0', method: 'event', params: { count: 1 } },
    { jsonrpc: '2.0', id: 2, method: 'second', params: {} },
  ])
})

test('responses are matched by id when they arrive out of order in one chunk', async () => {
  const { connection, input } = createConnection()
  const first = connection.request('first', {})
  const second = connection.request('second', {})
  input.write('{"id":2,"result":"ok"}\n{"id":1,"error":{"message":"failed"}}\n')
  await assert.rejects(first, { message: 'failed' })
  assert.equal(await second, 'ok')
})

test('a message with multibyte characters and U+2028 is reassembled from single bytes', async () => {
  const { connection, input } = createConnection()
  const expected = '中文\u2028🙂'
  const result = connection.request('echo', {})
  for (const byte of Buffer.from(`${JSON.stringify({ id: 1, result: expected })}\n`)) {
    input.write(Buffer.of(byte))
    await flushEvents()
  }
  input.end()
  assert.equal(await result, expected)
})

test('malformed lines and unknown response ids are ignored', async () => {
  const { connection, input } = createConnection()
  const result = connection.request('echo', {})
  input.end('not JSON\n\nnull\n{"id":9,"result":"other"}\n{"id":1,"result":"ok"}\n')
  assert.equal(await result, 'ok')
})

test('a handler result, no result and a thrown error each produce a response', async () => {
  const { input, readMessages } = createConnection({
    double: async ({ value }) => value * 2,
    ignore() {},
    fail: () => Promise.reject(new Error('failed')),
  })
  for (const [id, method] of ['double', 'ignore', 'fail'].entries())
    input.write(`${JSON.stringify({ id, method, params: { value: 21 } })}\n`)
  assert.deepEqual(
    (await readMessages()).toSorted((left, right) => left.id - right.id),
    [
      { jsonrpc: '2.0', id: 0, result: 42 },
      { jsonrpc: '2.0', id: 1, result: null },
      { jsonrpc: '2.0', id: 2, error: { code: -32000, message: 'failed' } },
    ],
  )
})

test('an unknown method produces an error response with a message code', async () => {
  const { input, readMessages } = createConnection()
  input.write('{"id":1,"method":"toString"}\n')
  const [{ error }] = await readMessages()
  assert.deepEqual(error.data, { messageCode: 'shim.unknown-method', parameters: { method: 'toString' } })
})

test('closing the input rejects pending and later requests', async () => {
  const { connection, input } = createConnection()
  const result = connection.request('first', {})
  input.destroy(new Error('connection reset'))
  await assert.rejects(result, /sidecar/)
  await connection.closed
  await assert.rejects(connection.request('second', {}), /sidecar/)
})

test('nothing is written after end', async () => {
  const { connection, output, readMessages } = createConnection()
  connection.end()
  connection.notify('event', {})
  assert.deepEqual(await readMessages(), [])
  assert.equal(output.writableEnded, true)
  assert.equal(output.errored, null)
})
