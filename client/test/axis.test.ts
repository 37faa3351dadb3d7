import assert from 'node:assert/strict'
import { test } from 'node:test'
import { createTokenAxis } from '../src/matrix/axis.ts'

test('createTokenAxis is linear up to a ratio of 20', () => {
  const { ticks, normalize } = createTokenAxis([150, 3000])
  assert.deepEqual(ticks, [0, 1000, 2000, 3000, 4000])
  assert.equal(normalize(3000), 0.75)
})

test('createTokenAxis is logarithmic above a ratio of 20 and clamps 0 to the origin', () => {
  const { ticks, normalize } = createTokenAxis([0, 150, 3001])
  assert.deepEqual(ticks, [100, 1000, 10_000])
  assert.deepEqual([0, 1000, 10_000].map(normalize), [0, 0.5, 1])
})

test('createTokenAxis has a non-empty range if every count is 0', () => {
  const { ticks, normalize } = createTokenAxis([0])
  assert.equal(ticks.at(-1), 6)
  assert.equal(normalize(0), 0)
})
