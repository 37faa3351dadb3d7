import assert from 'node:assert/strict'
import { test } from 'node:test'
import { createQueryMethods } from '../../host/queries.mjs'
import { createContext, isPending } from './fakes.mjs'

const MCP_CLIENT = '@deepseek-ai/dsh-mcp-client'
const DEFAULT_SERVICES = { appReady: { onReady: (callback) => callback() }, logger: { exporter() {} } }

const createMethods = (services, waitForSnapshots = async () => {}) =>
  createQueryMethods(createContext({ ...DEFAULT_SERVICES, ...services }), waitForSnapshots)

const createFiber = (fields) => ({ state: 2, getEffects: () => [], ...fields })

const createMcpEntry = (serverName) => ({
  options: { name: MCP_CLIENT },
  fiber: createFiber({ config: { serverName } }),
})

test('the log of a live session is returned after its snapshots are reported', async () => {
  const snapshots = Promise.withResolvers()
  const session = { header: { cwd: 'project' }, snapshotEvents: () => [{ seq: 0 }] }
  const methods = createMethods(
    { sessions: new Map([['live', session]]) },
    (cwd) => cwd === 'project' && snapshots.promise,
  )
  const log = methods.readSessionLog({ sessionId: 'live' })
  assert.equal(await isPending(log), true)
  snapshots.resolve()
  assert.equal(await log, '{"type":"session","cwd":"project"}\n{"seq":0}')
})

test('a stored session is opened read-only and closed after a read error', async (t) => {
  const close = t.mock.fn()
  const open = t.mock.fn(() => ({ read: () => Promise.reject(new Error('corrupt')), close }))
  const methods = createMethods({ sessions: new Map(), sessionPersistence: { open } })
  await assert.rejects(methods.readSessionLog({ sessionId: 'stored' }), { message: 'corrupt' })
  assert.deepEqual(open.mock.calls[0].arguments, ['stored', 'read'])
  assert.equal(close.mock.callCount(), 1)
})

test('a profile without presets has no catalog', async () => {
  await assert.rejects(createMethods({}).getCatalog(), { messageCode: 'shim.unsupported-profile' })
})

test('each plugin is listed with the reason that it is not running', async () => {
  const entries = [
    { fiber: createFiber() },
    { disabled: true },
    {},
    {
      fiber: createFiber({
        state: 0,
        uid: 1,
        await() {},
        inject: { llm: {}, database: {} },
        ctx: createContext({ llm: {} }),
      }),
    },
  ].map((entry) => ({ ...entry, options: {} }))
  const loader = { entries: () => entries, import: () => Promise.reject(new Error('syntax error')) }
  const problems = (await createMethods({ loader }).listPlugins()).map(({ problem }) => problem)
  assert.deepEqual(problems.slice(0, 3), [null, 'disabled', 'syntax error'])
  assert.match(problems[3], /service database$/)
})

test('a plugin lists the keys of its configuration, unless its schema allows any', async () => {
  const createObject = (...keys) => ({ type: 'object', dict: Object.fromEntries(keys.map((key) => [key, {}])) })
  const schemas = [
    { type: 'union', list: [createObject('a', 'b'), createObject('a', 'c')] },
    { type: 'intersect', list: [createObject('a'), { type: 'dict' }] },
    undefined,
  ]
  const entries = schemas.map((Config) => ({ options: {}, fiber: createFiber({ runtime: { Config } }) }))
  const plugins = await createMethods({ loader: { entries: () => entries } }).listPlugins()
  assert.deepEqual(
    plugins.map(({ configKeys }) => configKeys),
    [['a', 'b', 'c'], null, null],
  )
})

test('a disconnected MCP server has the error of its next attempt if the first was missed', async () => {
  let exporter
  const mcpResources = {
    request(serverName) {
      if (serverName === 'resources-only') throw new Error('aborted')
      setImmediate(() => exporter.export({ args: ['mcp-client(down): connection attempt failed: ENOENT'] }))
      throw new Error('mcp-client(down): server is disconnected')
    },
  }
  const loader = { entries: () => ['resources-only', 'down'].map(createMcpEntry) }
  const logger = { exporter: (value) => (exporter = value) }
  const plugins = await createMethods({ loader, logger, mcpResources }).listPlugins()
  assert.deepEqual(
    plugins.map(({ problem }) => problem),
    [null, 'the MCP server down is not connected (ENOENT)'],
  )
})
