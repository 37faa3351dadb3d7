import assert from 'node:assert/strict'
import { test } from 'node:test'
import type { Api } from '../src/api/types.ts'
import {
  buildReplayRequest,
  createReplayDraft,
  DIRECTORY_KEY,
  isPresetUnavailable,
  type ReplayDraft,
} from '../src/replay/draft.ts'

const TARGET = { run: 'run-1' }
const CATALOG = {
  default: { provider: 'acme', model: 'small', reasoningEffort: null },
  groups: [
    {
      id: 'acme',
      models: [
        { id: 'small', reasoning: { efforts: [], defaultEffort: null } },
        { id: 'large', reasoning: { efforts: [{ id: 'low' }, { id: 'high' }], defaultEffort: 'low' } },
      ],
    },
  ],
  presets: [{ id: 'standard' }, { id: 'minimal' }, { id: 'invalid', broken: 'Syntax error' }],
  defaultPreset: 'minimal',
} as unknown as Api['Catalog']

function createRun(fingerprint: Partial<Api['Fingerprint']> = {}, fields: object = {}) {
  return {
    id: 'run-1',
    prompt: 'Fix it.',
    prompts: [{ text: 'Fix it.' }, { text: 'Test it.' }],
    replay: null,
    fingerprint: { provider: 'acme', model: 'large', effort: 'high', preset: null, ...fingerprint },
    ...fields,
  } as Api['Run']
}

/** Returns the request body, as serialized, for the initial draft with `changes` applied. */
function buildRequestBody(changes: Partial<ReplayDraft>, fromCall?: string) {
  const run = createRun()
  const target = { ...TARGET, fromCall }
  const draft = { ...createReplayDraft(run, CATALOG, target), ...changes }
  return JSON.parse(JSON.stringify(buildReplayRequest(draft, run, target)))
}

test('createReplayDraft copies the baseline configuration', () => {
  assert.deepEqual(createReplayDraft(createRun({}, { replay: { systemPrompt: 'Be brief.' } }), CATALOG, TARGET), {
    prompts: ['Fix it.', 'Test it.'],
    routes: ['acme/large@high'],
    preset: 'standard',
    mode: 'live',
    repeats: 1,
    fromStep: 1,
    systemPrompt: 'Be brief.',
    recordedTools: [],
    budget: {},
  })
})

test('createReplayDraft uses run.prompt if run.prompts is empty', () => {
  assert.deepEqual(createReplayDraft(createRun({}, { prompts: [] }), CATALOG, TARGET).prompts, ['Fix it.'])
})

test('createReplayDraft falls back to the default effort, then to the default model', () => {
  assert.deepEqual(createReplayDraft(createRun({ effort: 'max' }), CATALOG, TARGET).routes, ['acme/large@low'])
  assert.deepEqual(createReplayDraft(createRun({ model: 'removed' }), CATALOG, TARGET).routes, ['acme/small@default'])
  assert.deepEqual(createReplayDraft(createRun(), { ...CATALOG, groups: [] }, TARGET).routes, [])
})

test('createReplayDraft replaces a missing or broken preset with the default preset', () => {
  assert.equal(isPresetUnavailable(createRun(), CATALOG), false)
  for (const preset of ['removed', 'invalid']) {
    assert.equal(isPresetUnavailable(createRun({ preset }), CATALOG), true)
    assert.equal(createReplayDraft(createRun({ preset }), CATALOG, TARGET).preset, 'minimal')
  }
})

test('buildReplayRequest omits unchanged and blank values', () => {
  assert.deepEqual(buildRequestBody({ systemPrompt: ' \n', liveTools: ' , ', [DIRECTORY_KEY]: '' }), {
    runs: ['run-1'],
    variants: ['acme/large@high#standard'],
    repeats: 1,
    recordedModel: false,
    recordedTools: [],
    budget: {},
  })
})

test('buildReplayRequest includes edited values', () => {
  const sharedFields = {
    prompts: ['Fix it.', 'Document it.'],
    repeats: 3,
    systemPrompt: 'Be brief.',
    recordedTools: ['bash'],
    timeoutMinutes: 5,
    budget: { tokens: 1000 },
  }
  const body = buildRequestBody({
    ...sharedFields,
    routes: ['acme/small@default', 'acme/large@low'],
    preset: 'minimal',
    liveTools: 'mcp__docs__*, search fetch',
    [DIRECTORY_KEY]: '/project',
  })
  assert.deepEqual(body, {
    ...sharedFields,
    runs: ['run-1'],
    variants: ['acme/small@default#minimal', 'acme/large@low#minimal'],
    liveTools: ['mcp__docs__*', 'search', 'fetch'],
    workspace: '/project',
    recordedModel: false,
  })
})

test('buildReplayRequest uses the baseline route in recorded-model mode', () => {
  const body = buildRequestBody({ mode: 'recorded-model', routes: ['acme/small@default'] })
  assert.deepEqual([body.recordedModel, body.variants], [true, ['acme/large@high#standard']])
})

test('buildReplayRequest sends fromStep and fromCall only in their modes', () => {
  assert.equal(buildRequestBody({ mode: 'from-step', fromStep: 4 }).fromStep, 4)
  assert.equal(buildRequestBody({ mode: 'from-step', fromStep: undefined }).fromStep, 1)
  assert.equal(buildRequestBody({}, 'call-7').fromCall, 'call-7')
  const body = buildRequestBody({ mode: 'live', fromStep: 4 }, 'call-7')
  assert.deepEqual([body.fromStep, body.fromCall], [undefined, undefined])
})

test('buildReplayRequest reads the directory from a draft persisted by version 0.5', () => {
  assert.equal(buildRequestBody(JSON.parse('{"folder": "/project"}')).workspace, '/project')
})
