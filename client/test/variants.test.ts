import assert from 'node:assert/strict'
import { test } from 'node:test'
import { addDefaultPreset, parseVariantKey, stripProvider } from '../src/variants.ts'

test('parseVariantKey accepts slashes and at signs in the model', () => {
  assert.deepEqual(parseVariantKey('acme/org/large@2026@high#minimal+edited'), {
    provider: 'acme',
    model: 'org/large@2026',
    effort: 'high',
    preset: 'minimal',
    label: 'edited',
  })
})

test('parseVariantKey returns a key in another format as the model', () => {
  assert.deepEqual(parseVariantKey('candidate'), {
    provider: '',
    model: 'candidate',
    effort: 'default',
    preset: undefined,
    label: undefined,
  })
})

test('stripProvider removes only the first path segment', () => {
  assert.deepEqual(['acme/org/large@high', 'candidate'].map(stripProvider), ['org/large@high', 'candidate'])
})

test('addDefaultPreset inserts the preset before the label and preserves an existing preset', () => {
  assert.equal(addDefaultPreset('acme/large@high'), 'acme/large@high#standard')
  assert.equal(addDefaultPreset('acme/large@high+edited'), 'acme/large@high#standard+edited')
  assert.equal(addDefaultPreset('acme/large@high#minimal+edited'), 'acme/large@high#minimal+edited')
})
