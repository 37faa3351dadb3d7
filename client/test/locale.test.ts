import assert from 'node:assert/strict'
import { afterEach, test } from 'node:test'
import {
  formatCompactNumber,
  formatDuration,
  formatNumber,
  formatPercentRange,
  formatTimestamp,
  formatUsage,
} from '../src/locale/format.ts'
import { setLanguage, t, translateName } from '../src/locale/index.ts'

afterEach(() => setLanguage('en'))

test('t selects the singular or plural form and localizes numbers', () => {
  assert.deepEqual(
    [0, 1, 1200].map((n) => t('unit.trials', { n })),
    ['0 trials', '1 trial', '1,200 trials'],
  )
})

test('setLanguage selects Chinese for any zh tag and English otherwise', () => {
  setLanguage('zh-TW')
  assert.equal(t('unit.trials', { n: 2 }), '2 次试验')
  setLanguage('de-DE')
  assert.equal(t('unit.trials', { n: 2 }), '2 trials')
})

test('translateName returns an unknown name unchanged', () => {
  assert.equal(translateName('end', 'timeout'), 'Timed out')
  assert.equal(translateName('end', 'custom-reason'), 'custom-reason')
})

test('formatDuration changes unit at 1 second, 2 minutes and 2 hours', () => {
  assert.deepEqual([0, 999, 1000, 119_900, 120_000, 7_194_000, 7_200_000].map(formatDuration), [
    '0 ms',
    '999 ms',
    '1 s',
    '119.9 s',
    '2 min',
    '119.9 min',
    '2 h',
  ])
})

test('formatCompactNumber rounds before abbreviating, in the active language', () => {
  assert.deepEqual([12.6, 1234.5, 25_000].map(formatCompactNumber), ['13', '1.2K', '25K'])
  setLanguage('zh')
  assert.deepEqual([12.6, 1234.5, 25_000].map(formatCompactNumber), ['13', '1235', '2.5万'])
})

test('formatNumber has at most one decimal digit', () => {
  assert.deepEqual([3, 1234.56].map(formatNumber), ['3', '1,234.6'])
})

test('formatPercentRange defaults to the full range', () => {
  assert.equal(formatPercentRange([0.207, 0.939]), '21–94%')
  assert.equal(formatPercentRange([]), '0–100%')
})

test('formatTimestamp uses local time and returns an empty string for 0', () => {
  assert.match(formatTimestamp(new Date(2026, 2, 4, 15, 6).getTime()), /^Mar 4, 2026, 3:06\sPM$/)
  assert.equal(formatTimestamp(0), '')
})

test('formatUsage selects the plural form after rounding', () => {
  assert.equal(formatUsage(1.04, 1200), '1 call · 1.2K tokens')
  assert.equal(formatUsage(2.46, 0), '2.5 calls · 0 tokens')
})
