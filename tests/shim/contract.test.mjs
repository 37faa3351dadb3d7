import assert from 'node:assert/strict'
import { existsSync, readdirSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { test } from 'node:test'
import { bundleRoot, contract } from '../../host/contract.mjs'

test('the sidecar module in plugin.json exists under bundleRoot', () => {
  const modulePath = `${join(bundleRoot, ...contract.launch.module.split('.'))}.py`
  assert.ok(existsSync(modulePath), `${modulePath} does not exist`)
})

test('the shim imports only built-in modules and its own files', () => {
  const hostDirectory = join(bundleRoot, 'host')
  const specifiers = readdirSync(hostDirectory)
    .filter((fileName) => fileName.endsWith('.mjs'))
    .flatMap((fileName) => [...readFileSync(join(hostDirectory, fileName), 'utf8').matchAll(/\bfrom '(.+?)'/g)])
    .map((match) => match[1])
  assert.ok(specifiers.includes('node:http'))
  assert.deepEqual(
    specifiers.filter((specifier) => !/^(node:|\.\/)/.test(specifier)),
    [],
  )
})
