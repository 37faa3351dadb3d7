import assert from 'node:assert/strict'
import { mkdirSync, mkdtempSync, realpathSync, rmSync, symlinkSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { test } from 'node:test'
import { resolveMappedPath } from '../../host/path-mapping.mjs'

function createFixture(t) {
  const root = realpathSync(mkdtempSync(join(tmpdir(), 'agent-lab-')))
  t.after(() => rmSync(root, { recursive: true }))
  const [original, store, copy] = ['project', 'store', 'store/copy'].map((name) => join(root, name))
  for (const directory of [original, join(copy, 'src')]) mkdirSync(directory, { recursive: true })
  const mappings = [
    { path: copy, source: copy },
    { path: original, source: copy },
    { path: store, source: null },
  ]
  return { root, original, store, copy, resolve: (path) => resolveMappedPath(mappings, path) }
}

test('the original leads to the copy, and a name that only starts like it does not', (t) => {
  const { original, copy, resolve } = createFixture(t)
  assert.equal(resolve(`${original}/src/../new/a.txt`), `${copy}/new/a.txt`)
  assert.equal(resolve(`${original}2/a.txt`), `${original}2/a.txt`)
  assert.equal(resolve(`${copy}/../runs/a.json`), null)
})

test('symlinks are read from the copy, and their targets are mapped too', (t) => {
  const { root, original, store, copy, resolve } = createFixture(t)
  symlinkSync('/etc', join(original, 'src'))
  symlinkSync(store, join(copy, 'store'))
  symlinkSync(original, join(root, 'alias'))
  symlinkSync('loop', join(copy, 'loop'))
  assert.equal(resolve(`${root}/alias/src/a.txt`), `${copy}/src/a.txt`)
  assert.equal(resolve(`${original}/store/runs`), null)
  assert.equal(resolve(`${copy}/store/../project/a.txt`), `${copy}/a.txt`)
  assert.equal(resolve(`${copy}/loop`), null)
})

test('without mappings, random paths through symlinks resolve as the system resolves them', (t) => {
  const { root } = createFixture(t)
  mkdirSync(join(root, 'a/a/a'), { recursive: true })
  for (const [link, target] of Object.entries({ b: 'a/a', 'a/b': root, 'a/a/b': '../b/b', 'a/a/a/b': '../..' }))
    symlinkSync(target, join(root, link))
  let seed = 7
  let resolvedCount = 0
  for (let index = 0; index < 500; index++) {
    const parts = Array.from({ length: 5 }, () => {
      seed = (seed * 48271) % 2147483647
      return ['a', 'b', 'b', '..', '.', ''][seed % 6]
    })
    const path = [root, ...parts].join('/')
    let expected
    try {
      expected = realpathSync.native(path)
    } catch {
      continue
    }
    assert.equal(resolveMappedPath([], path), expected, path)
    resolvedCount++
  }
  assert.ok(resolvedCount > 200)
})

test('a mapping with a cutoff leaves older files and spill files unmapped', (t) => {
  const { root, copy } = createFixture(t)
  mkdirSync(join(root, 'dsh-spill-a'))
  const [file, spillFile] = ['a.txt', 'dsh-spill-a/out.txt'].map((name) => join(root, name))
  for (const path of [file, spillFile]) writeFileSync(path, '')
  const resolve = (path, cutoffMs) => resolveMappedPath([{ path: root, source: copy, cutoffMs }], path)
  assert.equal(resolve(file, Date.now() + 60_000), file)
  assert.equal(resolve(file, 0), join(copy, 'a.txt'))
  assert.equal(resolve(spillFile, 0), spillFile)
  assert.equal(resolve(join(root, 'dsh-spill-a'), 0), join(copy, 'dsh-spill-a'))
})
