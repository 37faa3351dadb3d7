import assert from 'node:assert/strict'
import { normalize } from 'node:path'
import { test } from 'node:test'
import { registerTurnSnapshots } from '../../host/turn-snapshots.mjs'
import { createContext, createSidecar, isPending } from './fakes.mjs'

const CWD = normalize('/project')
const createSession = (id, cwd = CWD, header = {}) => ({ id, header: { cwd: normalize(cwd), ...header } })
const createSubagent = () => createSession('child', CWD, { origin: 'subagent', parentSession: 'user' })

function createFixture(services = {}) {
  const session = createSession('user')
  const snapshot = Promise.withResolvers()
  const ctx = createContext({ sessions: new Map([['user', session]]), ...services })
  const writable = Promise.withResolvers()
  const sidecar = createSidecar((method) => (method === 'turn.createSnapshot' ? snapshot : writable).promise)
  return {
    sidecar,
    snapshot,
    writable,
    waitForSnapshots: registerTurnSnapshots(ctx, sidecar, (sessionId) => sessionId === 'trial'),
    emitEvent: (type, source = session) => ctx.emit('session/event', source, { type, data: { turn: 3 } }),
    callTool: (caller = session) =>
      ctx.emit(
        'tools/pre-execute',
        { agent: { session: caller }, name: 'write', arguments: { id: caller.id } },
        () => 'executed',
      ),
  }
}

test('a snapshot blocks tools in its directory and subdirectories only', async () => {
  const { sidecar, snapshot, emitEvent, callTool, waitForSnapshots } = createFixture()
  emitEvent('turn/start')
  const blockedCalls = [callTool(), callTool(createSession('nested', '/project/src'))]
  assert.equal(await isPending(callTool(createSession('sibling', '/project-2'))), false)
  assert.equal(await isPending(Promise.race([...blockedCalls, waitForSnapshots(CWD)])), true)
  snapshot.resolve({ snapshot: 'digest' })
  assert.deepEqual(await Promise.all(blockedCalls), ['executed', 'executed'])
  assert.deepEqual(sidecar.notifications, [
    [
      'turn.recordSnapshot',
      {
        sessionId: 'user',
        turn: 3,
        phase: 'before',
        cwd: CWD,
        snapshot: 'digest',
        timedOut: false,
      },
    ],
  ])
})

test('a snapshot that exceeds the timeout unblocks the tool and is reported as timed out', async (t) => {
  t.mock.timers.enable({ apis: ['setTimeout'] })
  const { sidecar, snapshot, emitEvent, callTool, waitForSnapshots } = createFixture()
  emitEvent('turn/start')
  const call = callTool()
  t.mock.timers.tick(5000)
  assert.equal(await isPending(call), false)
  snapshot.resolve({ snapshot: 'digest' })
  await waitForSnapshots(CWD)
  assert.equal(sidecar.notifications[0][1].timedOut, true)
})

test('a failed snapshot request does not fail the tool call', async () => {
  const { sidecar, snapshot, emitEvent, callTool } = createFixture()
  emitEvent('turn/start')
  snapshot.reject(new Error('disconnected'))
  assert.equal(await callTool(), 'executed')
  assert.deepEqual(sidecar.notifications, [])
})

test('trials, subagents and other event types request no snapshot', () => {
  const { sidecar, emitEvent } = createFixture()
  emitEvent('turn/start', createSession('trial'))
  emitEvent('turn/start', createSubagent())
  emitEvent('step/start')
  assert.deepEqual(sidecar.requests, [])
})

test('the end of a turn reports the calls of other sessions, but not of its own subagents', async () => {
  const { sidecar, snapshot, emitEvent, callTool, waitForSnapshots } = createFixture()
  snapshot.resolve({ snapshot: 'digest' })
  emitEvent('turn/start')
  for (const caller of [createSession('user'), createSubagent(), createSession('other')]) await callTool(caller)
  emitEvent('turn/end')
  await waitForSnapshots(CWD)
  const { phase, otherSessionCalls } = sidecar.notifications[1][1]
  assert.deepEqual([phase, otherSessionCalls], ['after', [['write', { id: 'other' }]]])
})

for (const isWritable of [true, false])
  test(`a tool ${isWritable ? 'starts' : 'waits'} during a snapshot if writable is ${isWritable}`, async () => {
    const { sidecar, snapshot, writable, emitEvent, callTool, waitForSnapshots } = createFixture()
    emitEvent('turn/start')
    writable.resolve(isWritable)
    assert.equal(await isPending(callTool()), !isWritable)
    snapshot.resolve({ snapshot: 'digest' })
    await waitForSnapshots(CWD)
    assert.equal(sidecar.notifications[0][1].timedOut, false)
  })

test('the end of a turn reports background work, sandbox modes and calls in other directories', async () => {
  const jobs = [{ owner: 'user', label: 'make' }, { owner: 'user', label: 'ended', finishedAt: 1 }, { label: 'shared' }]
  const services = { jobs: { list: () => jobs }, sandboxPolicy: { resolve: () => ({ mode: 'read-only' }) } }
  const { sidecar, snapshot, emitEvent, callTool, waitForSnapshots } = createFixture(services)
  snapshot.resolve({ snapshot: 'digest' })
  emitEvent('turn/start')
  emitEvent('turn/start', createSubagent())
  for (const caller of [createSession('user'), createSession('other', '/sibling')]) await callTool(caller)
  emitEvent('turn/end')
  emitEvent('turn/end', createSubagent())
  emitEvent('turn/end')
  await waitForSnapshots(CWD)
  const [, first, second] = sidecar.notifications.map(([, report]) => report)
  assert.deepEqual([first.hasRunningSubagent, second.hasRunningSubagent], [true, false])
  assert.deepEqual([first.runningJobs, first.sandboxModes], [['make'], ['read-only']])
  assert.deepEqual(first.outsideCalls, [[normalize('/sibling'), 'write', { id: 'other' }]])
})
