import assert from 'node:assert/strict'
import { test } from 'node:test'
import { setImmediate as flushEvents } from 'node:timers/promises'
import { contract } from '../../host/contract.mjs'
import { registerTools } from '../../host/tools.mjs'
import { createContext, createSidecar } from './fakes.mjs'

const AGENT = {
  id: 'caller',
  options: { maxTokens: 50, subagentDepth: 2 },
  session: {
    id: 'caller',
    header: { cwd: 'project', delegationDepth: 1 },
    requestHeader: () => ({ config: { model: 'flash' } }),
  },
}

function createFixture(config = {}, sidecar = createSidecar()) {
  const tools = new Map()
  function register(tool) {
    if (tools.has(tool.name)) throw new Error('duplicate name')
    tools.set(tool.name, tool)
    return () => tools.delete(tool.name)
  }
  const ctx = createContext({
    tools: { register },
    agentPresets: { composedPreset: () => 'standard' },
    sandboxPolicy: { resolve: () => ({ mode: 'read-only' }) },
  })
  const methods = registerTools(ctx, { ...contract.config, ...config }, sidecar, { getTrialId: () => 'trial' })
  return { tools, methods }
}

test('the configuration names and disables the tools', () => {
  assert.deepEqual(
    [...createFixture({ runToolName: 'custom' }).tools.keys()],
    ['agent_experiment_list_presets', 'custom', 'agent_experiment_compare'],
  )
  assert.equal(createFixture({ experimentTools: false }).tools.size, 0)
})

test('a registration error is reported, and the sidecar can unregister the other tools', (t) => {
  t.mock.method(console, 'error', () => {})
  const { tools, methods } = createFixture({ compareToolName: 'agent_experiment_run' })
  assert.equal(methods['tools.getRegistrationError'](), 'Error: duplicate name')
  assert.equal(tools.size, 2)
  methods['tools.unregister']({ reason: 'invalid configuration' })
  assert.equal(tools.size, 0)
})

test('a call sends the settings of the caller, and an abort cancels it', async () => {
  const response = Promise.withResolvers()
  const sidecar = createSidecar(() => response.promise)
  const controller = new AbortController()
  const tool = createFixture({}, sidecar).tools.get('agent_experiment_run')
  const result = tool.execute({ task: 'test' }, { agent: AGENT, signal: controller.signal })
  await flushEvents()
  const [method, { id, ...params }] = sidecar.requests[0]
  assert.equal(method, 'experiment.call')
  assert.deepEqual(params, {
    tool: 'run',
    args: { task: 'test' },
    caller: {
      sessionId: 'caller',
      cwd: 'project',
      preset: 'standard',
      depth: 2,
      route: { model: 'flash', maxTokens: 50 },
      sandboxMode: 'read-only',
      trial: 'trial',
    },
  })
  controller.abort()
  assert.deepEqual(sidecar.notifications, [['experiment.cancel', { id }]])
  response.reject(new Error('cancelled'))
  assert.deepEqual(await result, {})
})
