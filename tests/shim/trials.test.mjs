import assert from 'node:assert/strict'
import { test } from 'node:test'
import { TrialManager } from '../../host/trials.mjs'
import { createContext, createSidecar } from './fakes.mjs'

const SPEC = {
  sessionId: 'root',
  hiddenTools: [],
  mcpServers: [],
  recordedTools: [],
  confinedTools: ['bash'],
  recordedModel: true,
  events: ['turn/end'],
}

function createAgent(id, header = {}) {
  return { id, ctx: createContext(), session: { id, header, snapshotEvents: () => [] }, cancel() {}, whenIdle() {} }
}

function createFixture(t, handleRequest) {
  const handle = { agent: createAgent('root'), dispose: t.mock.fn(async () => {}) }
  const ctx = createContext({
    agents: { create: async () => handle, get() {} },
    sessions: { flush: () => true },
    tools: { get: (name) => ({ name }), createSuccessResult: (_, tool) => tool.output.render()[0].text },
  })
  const sidecar = createSidecar(handleRequest)
  return { ctx, handle, sidecar, trials: new TrialManager(ctx, sidecar) }
}

test('a trial contains its subagents, but not its forks, until it is closed', async (t) => {
  const { ctx, handle, trials } = createFixture(t)
  const getTrialIds = () => ['root', 'child', 'fork'].map((sessionId) => trials.getTrialId(sessionId))
  await trials.start(SPEC)
  ctx.emit('agent/created', { agent: createAgent('child', { origin: 'subagent', parentSession: 'root' }) })
  ctx.emit('agent/created', { agent: createAgent('fork', { parentSession: 'root' }) })
  assert.deepEqual(getTrialIds(), ['root', 'root', undefined])
  assert.deepEqual(await trials.close({ sessionId: 'root', cause: 'user' }), {
    idle: true,
    persisted: true,
    log: '{"type":"session"}',
  })
  assert.deepEqual(getTrialIds(), [undefined, undefined, undefined])
  assert.equal(handle.dispose.mock.callCount(), 1)
})

test('a trial that is closed while it starts is disposed of and unregistered', async (t) => {
  const { handle, trials } = createFixture(t)
  const startup = trials.start(SPEC)
  assert.deepEqual(await trials.close({ sessionId: 'root', cause: 'user' }), { persisted: false })
  await startup
  assert.equal(handle.dispose.mock.callCount(), 1)
  assert.equal(trials.getTrialId('root'), undefined)
})

test('only the requested event types of trial sessions are forwarded', async (t) => {
  const { ctx, sidecar, trials } = createFixture(t)
  await trials.start(SPEC)
  ctx.emit('session/event', { id: 'root' }, { type: 'turn/start' })
  ctx.emit('session/event', { id: 'user' }, { type: 'turn/end' })
  ctx.emit('session/event', { id: 'root' }, { type: 'turn/end' })
  assert.deepEqual(sidecar.notifications, [
    ['trial.reportEvent', { trial: 'root', sessionId: 'root', type: 'turn/end', line: '{"type":"turn/end"}' }],
  ])
})

test('a trial streams recorded replies, then live replies when the sidecar returns null', async (t) => {
  const replies = [['recorded'], null]
  const { ctx, trials } = createFixture(t, () => replies.shift())
  const streamReply = (sessionId) => Array.fromAsync(ctx.emit('llm/stream', { sessionId }, () => ['live']))
  await trials.start(SPEC)
  assert.deepEqual(await streamReply('user'), ['live'])
  assert.deepEqual(await streamReply('root'), ['recorded'])
  assert.deepEqual(await streamReply('root'), ['live'])
})

test('the sidecar replaces, allows or blocks calls to tools that are not confined', async (t) => {
  const { ctx, trials } = createFixture(t, (_, { name }) => {
    if (name === 'allowed') return null
    return name === 'replaced' ? { text: 'recorded' } : Promise.reject(new Error('blocked'))
  })
  const callTool = (name, id = 'root') => ctx.emit('tools/execute', { name, agent: { id } }, () => 'executed')
  await trials.start(SPEC)
  assert.equal(await callTool('replaced'), 'recorded')
  assert.equal(await callTool('allowed'), 'executed')
  await assert.rejects(callTool('external'), { message: 'blocked' })
  assert.equal(await callTool('bash'), 'executed')
  assert.equal(await callTool('external', 'user'), 'executed')
})
