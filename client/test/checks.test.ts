import assert from 'node:assert/strict'
import { test } from 'node:test'
import type { Check } from '../src/api/types.ts'
import { formatCheck } from '../src/checks/format.ts'
import { type CheckTypes, convertDraftToChecks, createCheckDraft, getCheckFields } from '../src/checks/schema.ts'

const CHECK_TYPES: CheckTypes = {
  'max-failures': {
    required: ['type', 'max'],
    properties: {
      type: { type: 'string' },
      max: { type: 'integer' },
      timeout: { anyOf: [{ type: 'number', minimum: 1 }, { type: 'null' }], default: null },
    },
  },
  'changed-files': {
    required: ['allow'],
    properties: { allow: { type: 'array' }, protect: { type: 'array' }, hard: { type: 'boolean' } },
  },
}

test('getCheckFields excludes the discriminator and unwraps nullable fields', () => {
  const fields = getCheckFields(CHECK_TYPES['max-failures'])
  assert.deepEqual(
    fields.map(({ name, type, required, minimum }) => [name, type, required, minimum]),
    [
      ['max', 'integer', true, undefined],
      ['timeout', 'number', false, 1],
    ],
  )
  assert.deepEqual(getCheckFields(undefined), [])
})

test('createCheckDraft sets includeCache only for a token limit', () => {
  assert.deepEqual(createCheckDraft('max-total-tokens'), { type: 'max-total-tokens', includeCache: true })
  assert.deepEqual(createCheckDraft('command'), { type: 'command' })
})

test('convertDraftToChecks returns no check while a required field is empty', () => {
  for (const max of [undefined, null, '']) {
    assert.deepEqual(convertDraftToChecks({ type: 'max-failures', max }, CHECK_TYPES), [])
  }
})

test('convertDraftToChecks preserves 0 and omits empty and unknown fields', () => {
  const draft = { type: 'max-failures', max: 0, timeout: null, unknown: 1 }
  assert.deepEqual(convertDraftToChecks(draft, CHECK_TYPES), [{ type: 'max-failures', max: 0 }])
})

test('convertDraftToChecks trims array items and preserves false', () => {
  const draft = { type: 'changed-files', allow: [' a.py ', '', 'b.py'], protect: [' '], hard: false }
  assert.deepEqual(convertDraftToChecks(draft, CHECK_TYPES), [
    { type: 'changed-files', allow: ['a.py', 'b.py'], hard: false },
  ])
})

test('convertDraftToChecks accepts an empty required array', () => {
  assert.deepEqual(convertDraftToChecks({ type: 'changed-files' }, CHECK_TYPES), [{ type: 'changed-files', allow: [] }])
})

for (const [check, expected] of [
  [{ type: 'no-tool', hard: false }, 'Calls no tool'],
  [{ type: 'file-contains', path: 'a.py', text: 'add', hard: true }, 'File contains: a.py · “add” · Hard'],
  [{ type: 'command', run: 'make', timeout: 60, protect: null }, 'Command passes: make · Timeout 60'],
  [{ type: 'changed-files', allow: [] }, 'Allowed file changes: none'],
  [{ type: 'custom', names: ['a', 'b'], depth: 0 }, 'custom: a, b · depth 0'],
] as const) {
  test(`formatCheck formats a ${check.type} check`, () => assert.equal(formatCheck(check as Check), expected))
}
