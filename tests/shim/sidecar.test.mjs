import assert from 'node:assert/strict'
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { test } from 'node:test'
import { contract } from '../../host/contract.mjs'
import { SidecarSupervisor } from '../../host/sidecar.mjs'
import { createContext } from './fakes.mjs'

const OPTIONS = { timeout: 10_000, skip: process.platform === 'win32' && 'The fake interpreter needs a shebang line' }
const FAKE_INTERPRETER = `#!${process.execPath}
import { RpcConnection } from '${import.meta.resolve('../../host/rpc.mjs')}'
let handshake
new RpcConnection(process.stdin, process.stdout, {
  hello(params) {
    handshake = params
    return { port: 1234 }
  },
  inspect: () => ({ handshake, pid: process.pid, args: process.argv.slice(2), environment: process.env }),
  crash: () => process.exit(1),
})
`

function startSupervisor(t, { interpreterName = 'python.mjs', environment = {}, onDisconnect = async () => {} } = {}) {
  const home = mkdtempSync(join(tmpdir(), 'agent-lab-shim-'))
  writeFileSync(join(home, 'python.mjs'), FAKE_INTERPRETER, { mode: 0o755 })
  writeFileSync(join(home, 'agent-lab.json'), JSON.stringify({ python: join(home, interpreterName) }))
  const originalEnvironment = process.env
  process.env = environment
  const sidecar = new SidecarSupervisor(createContext({ profileContext: { name: 'work', home, dir: home } }), {
    setting: 1,
  })
  const supervision = sidecar.supervise({}, onDisconnect)
  t.after(async () => {
    await sidecar.stop()
    await supervision
    process.env = originalEnvironment
    rmSync(home, { recursive: true })
  })
  return { sidecar, home }
}

test('secrets reach the sidecar in the handshake, not in its environment', OPTIONS, async (t) => {
  const environment = { service_api_key: 'secret', PYTHONPATH: 'lib', DSH_WEB_URL: 'url', EDITOR: 'vi' }
  const { sidecar, home } = startSupervisor(t, { environment })
  assert.equal((await sidecar.waitUntilReady()).port, 1234)
  const child = await sidecar.request('inspect', {})
  assert.deepEqual(child.args, ['-P', '-m', contract.launch.module])
  assert.deepEqual(child.handshake, {
    protocol: contract.protocol,
    token: sidecar.token,
    config: { setting: 1 },
    profile: 'work',
    secrets: { service_api_key: 'secret' },
  })
  assert.deepEqual(
    Object.keys(environment).filter((name) => name in child.environment),
    ['EDITOR'],
  )
  assert.equal(child.environment.DSH_HOME, home)
})

test('a crashed sidecar is restarted, and stop terminates it', OPTIONS, async (t) => {
  const disconnected = Promise.withResolvers()
  const { sidecar } = startSupervisor(t, { onDisconnect: disconnected.resolve })
  const firstChild = await sidecar.request('inspect', {})
  await assert.rejects(sidecar.request('crash', {}), /sidecar/)
  await disconnected.promise
  const { pid } = await sidecar.request('inspect', {})
  assert.notEqual(pid, firstChild.pid)
  await sidecar.stop()
  assert.throws(() => process.kill(pid, 0), { code: 'ESRCH' })
})

test('a missing interpreter is reported with its path and a remedy', OPTIONS, async (t) => {
  t.mock.method(console, 'error', () => {})
  const { sidecar } = startSupervisor(t, { interpreterName: 'missing-python' })
  await assert.rejects(sidecar.waitUntilReady(), {
    code: 'sidecar-down',
    messageCode: 'shim.interpreter-failed',
    message: /missing-python/,
    remedy: /agent-lab install/,
  })
})
