import assert from 'node:assert/strict'
import { globSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { test } from 'node:test'
import { bundleRoot } from '../../host/contract.mjs'
import { catalogs, ShimError } from '../../host/messages.mjs'

const listPlaceholders = (catalog) =>
  Object.fromEntries(Object.entries(catalog).map(([code, template]) => [code, new Set(template.match(/\{\w+\}/g))]))

test('the Chinese catalog translates every code, with the same parameters', () => {
  assert.deepEqual(listPlaceholders(catalogs.zh), listPlaceholders(catalogs.en))
  assert.deepEqual(
    Object.keys(catalogs.zh).filter((code) => !/\p{Script=Han}/u.test(catalogs.zh[code])),
    [],
  )
})

test('the catalogs contain exactly the codes that the shim uses', () => {
  const usedCodes = globSync('host/*.mjs', { cwd: bundleRoot }).flatMap(
    (path) => readFileSync(join(bundleRoot, path), 'utf8').match(/(?<=')shim\.[\w-]+(?=')/g) ?? [],
  )
  const catalogCodes = Object.keys(catalogs.en).filter((code) => !code.endsWith('.remedy'))
  assert.deepEqual(new Set(catalogCodes), new Set(usedCodes))
})

test('a parameter value is inserted literally', () => {
  assert.equal(new ShimError('shim.startup-failed', { reason: '$& {x}' }).message, 'Agent Lab cannot start: $& {x}')
})
