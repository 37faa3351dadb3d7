import assert from 'node:assert/strict'
import { test } from 'node:test'
import { getErrorMessage, waitWithTimeout } from '../../host/common.mjs'
import { isPending } from './fakes.mjs'

test('getErrorMessage accepts errors and other thrown values', () => {
  assert.equal(getErrorMessage(new TypeError('invalid value')), 'invalid value')
  assert.equal(getErrorMessage(404), '404')
})

test('waitWithTimeout propagates the result or error of the promise', async () => {
  assert.equal(await waitWithTimeout(Promise.resolve(7), 1000), 7)
  await assert.rejects(waitWithTimeout(Promise.reject(new Error('failed')), 1000), { message: 'failed' })
})

test('waitWithTimeout resolves to undefined at the timeout', async (t) => {
  t.mock.timers.enable({ apis: ['setTimeout'] })
  const result = waitWithTimeout(new Promise(() => {}), 1000)
  t.mock.timers.tick(999)
  assert.equal(await isPending(result), true)
  t.mock.timers.tick(1)
  assert.equal(await result, undefined)
})
