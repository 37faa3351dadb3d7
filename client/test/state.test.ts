import assert from 'node:assert/strict'
import { beforeEach, test } from 'node:test'
import { openDialog, selectRuns, useLabStore } from '../src/state.ts'

beforeEach(() => useLabStore.setState(useLabStore.getInitialState()))

for (const { name, initial, runIds, side, expected } of [
  { name: 'ignores an empty list', initial: ['a', 'b'], runIds: [], expected: ['a', 'b'] },
  { name: 'replaces side A', initial: ['a', 'b'], runIds: ['x', 'y'], side: 'a' as const, expected: ['x', 'b'] },
  { name: 'replaces side B', initial: ['a', 'b'], runIds: ['x'], side: 'b' as const, expected: ['a', 'x'] },
  { name: 'compares two new runs', initial: ['a', null], runIds: ['x', 'y'], expected: ['x', 'y'] },
  { name: 'fills an empty side B', initial: ['a', null], runIds: ['x'], expected: ['a', 'x'] },
  { name: 'does not compare a run with itself', initial: ['a', null], runIds: ['a'], expected: ['a', null] },
  { name: 'replaces a complete comparison', initial: ['a', 'b'], runIds: ['x'], expected: ['x', null] },
]) {
  test(`selectRuns ${name}`, () => {
    useLabStore.setState({ a: initial[0], b: initial[1] })
    selectRuns(runIds, side)
    const { a, b } = useLabStore.getState()
    assert.deepEqual([a, b], expected)
  })
}

test('the state is persisted in the sessionStorage format of version 0.5', () => {
  openDialog({ kind: 'pick', side: 'b' })
  assert.equal(
    sessionStorage.getItem('agent-lab'),
    '{"state":{"tab":"compare","a":null,"b":null,"dialog":{"kind":"pick","side":"b"},"watched":null,"kept":{}},"version":0}',
  )
})
