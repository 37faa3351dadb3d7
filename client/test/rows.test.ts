import assert from 'node:assert/strict'
import { test } from 'node:test'
import {
  countNestedCalls,
  findNextDifference,
  getAncestorIndexes,
  getVisibleIndexes,
  type Row,
  shortenPaths,
} from '../src/compare/rows.ts'

const ROWS: Row[] = [
  { name: 'run_code', status: 'same' },
  { name: 'subagent', status: 'same', parent: 0 },
  { name: 'bash', status: 'flip', parent: 1 },
  { name: 'read', status: 'same', parent: 0 },
  { name: 'grep', status: 'args', parent: null },
  { name: 'write', status: 'same' },
]

test('getAncestorIndexes lists ancestors nearest first, including index 0', () => {
  assert.deepEqual(getAncestorIndexes(ROWS, 2), [1, 0])
  assert.deepEqual(getAncestorIndexes(ROWS, 4), [])
})

test('countNestedCalls counts descendants at every depth', () => {
  assert.deepEqual(
    countNestedCalls(ROWS),
    new Map([
      [0, { callCount: 3, differenceCount: 1 }],
      [1, { callCount: 1, differenceCount: 1 }],
    ]),
  )
})

test('getVisibleIndexes hides all descendants of a collapsed row', () => {
  const counts = countNestedCalls(ROWS)
  assert.deepEqual(getVisibleIndexes(ROWS, counts, [], false), [0, 1, 2, 3, 4, 5])
  assert.deepEqual(getVisibleIndexes(ROWS, counts, [1], false), [0, 1, 3, 4, 5])
  assert.deepEqual(getVisibleIndexes(ROWS, counts, [0], false), [0, 4, 5])
})

test('getVisibleIndexes with onlyDifferences includes the unchanged ancestors of a difference', () => {
  const counts = countNestedCalls(ROWS)
  assert.deepEqual(getVisibleIndexes(ROWS, counts, [], true), [0, 1, 2, 4])
  assert.deepEqual(getVisibleIndexes(ROWS, counts, [0], true), [0, 4])
})

test('findNextDifference wraps around in both directions', () => {
  assert.deepEqual(
    [null, 2, 3, 4].map((index) => findNextDifference(ROWS, index, 1)),
    [2, 4, 4, 2],
  )
  assert.deepEqual(
    [null, 4, 3, 2].map((index) => findNextDifference(ROWS, index, -1)),
    [4, 2, 2, 4],
  )
})

test('findNextDifference starts at index 0 if no row is selected', () => {
  assert.equal(findNextDifference(ROWS.with(0, { name: 'run_code', status: 'result' }), null, 1), 0)
})

test('findNextDifference returns undefined if no row differs', () => {
  assert.equal(findNextDifference(ROWS.slice(0, 2), null, 1), undefined)
  assert.equal(findNextDifference([], null, -1), undefined)
})

test('shortenPaths replaces a long directory and preserves the file name', () => {
  assert.equal(shortenPaths('cat /home/user/projects/example/src/module/main.py -n'), 'cat …/main.py -n')
  assert.equal(shortenPaths(String.raw`C:\Users\user\projects\example\src\main.py`), String.raw`…\main.py`)
})

test('shortenPaths preserves short paths and URLs', () => {
  for (const text of ['cat src/main.py', 'https://example.com/documentation/reference/api/index.html']) {
    assert.equal(shortenPaths(text), text)
  }
})
