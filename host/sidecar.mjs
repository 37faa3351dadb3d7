import { spawn } from 'node:child_process'
import { randomBytes } from 'node:crypto'
import { existsSync, readFileSync, rmSync } from 'node:fs'
import { connect } from 'node:net'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { getErrorMessage, waitWithTimeout } from './common.mjs'
import { bundleRoot, contract } from './contract.mjs'
import { ShimError } from './messages.mjs'
import { RpcConnection } from './rpc.mjs'

/** @import { Dsh } from './contract.mjs' */
/** @import { RpcMethods } from './rpc.mjs' */

const SECRET_VARIABLE_PATTERN = new RegExp(contract.launch.secretVariablePattern, 'i')
// These variables configure DSH or the user's own Python, so the sidecar does not inherit them.
const HOST_VARIABLE_PATTERN = /^(DSH_|PYTHONPATH$|PYTHONHOME$|VIRTUAL_ENV$)/
const STOP_TIMEOUT_MS = 3000
const MIN_BACKOFF_MS = 100
const MAX_BACKOFF_MS = 30_000
const STDERR_TAIL_LENGTH = 600

/**
 * Spawns the sidecar process and restarts it when it exits. If `AGENT_LAB_ATTACH` is set, it connects instead to the
 * `agent-lab` command that launched this DSH process.
 */
export class SidecarSupervisor {
  /** The bearer token with which the proxy authenticates to the sidecar. */
  token = randomBytes(32).toString('hex')
  /** The most recent connection, which may be closed. @type {RpcConnection | undefined} */
  connection
  /** @type {PromiseWithResolvers<{connection: RpcConnection, port: number} | ShimError>} */
  #startup = Promise.withResolvers()
  /** Resolves when the child exits, to its spawn error or the tail of its stderr. @type {Promise<ShimError | string>} */
  #exited = Promise.resolve('')
  /** @type {import('node:child_process').ChildProcess | undefined} */
  #child
  #stopController = new AbortController()
  #ctx
  #config

  /**
   * @param {Dsh} ctx
   * @param {Record<string, any>} config The plugin configuration, which the handshake sends to the sidecar.
   */
  constructor(ctx, config) {
    this.#ctx = ctx
    this.#config = config
  }

  /**
   * Returns the sidecar's connection and HTTP port, waiting up to `contract.timeouts.startMs` for it to start.
   * Throws a `ShimError` on timeout or if the sidecar failed to start.
   */
  async waitUntilReady() {
    const outcome = await waitWithTimeout(this.#startup.promise, contract.timeouts.startMs)
    if (!outcome) throw new ShimError('shim.sidecar-starting', {}, 'starting')
    if (outcome instanceof ShimError) throw outcome
    return outcome
  }

  /**
   * Waits until the sidecar is ready, then calls `method` with `params` and returns the result.
   * @param {string} method
   * @param {object} params
   */
  async request(method, params) {
    return (await this.waitUntilReady()).connection.request(method, params)
  }

  /**
   * Runs the sidecar until `stop` is called, restarting it with exponential backoff.
   * In attached mode, a disconnect exits DSH instead.
   * @param {RpcMethods} methods Handlers for the sidecar's requests.
   * @param {() => Promise<unknown>} onDisconnect Awaited after every disconnect or failed start.
   */
  async supervise(methods, onDisconnect) {
    const { signal } = this.#stopController
    const attachAddress = process.env.AGENT_LAB_ATTACH
    for (let backoffMs = MIN_BACKOFF_MS; !signal.aborted; backoffMs = Math.min(backoffMs * 2, MAX_BACKOFF_MS)) {
      const startTime = Date.now()
      try {
        const connection = attachAddress ? this.#attachToCommand(attachAddress, methods) : this.#spawnProcess(methods)
        this.connection = connection
        await this.#performHandshake(connection)
        await connection.closed
        this.#startup = Promise.withResolvers()
      } catch (error) {
        this.connection?.end()
        const reason = (await waitWithTimeout(this.#exited, STOP_TIMEOUT_MS)) || getErrorMessage(error)
        const startupError =
          reason instanceof ShimError ? reason : new ShimError('shim.startup-failed', { reason }, 'sidecar-down')
        if (!signal.aborted) console.error(`agent-lab: ${startupError.message} ${startupError.remedy}`)
        // Make callers fail immediately instead of waiting for a sidecar that is known not to start.
        this.#setStartupOutcome(startupError)
      }
      await onDisconnect()
      if (attachAddress && !signal.aborted) return this.#ctx.get('appExit')(0)
      await waitWithTimeout(this.#exited, STOP_TIMEOUT_MS)
      // The backoff grows only for repeated crashes: it is reset after a SIGKILL or a long uptime.
      if (this.#child?.signalCode === 'SIGKILL' || Date.now() - startTime > MAX_BACKOFF_MS) backoffMs = MIN_BACKOFF_MS
      await sleep(backoffMs, undefined, { signal }).catch(() => {})
    }
  }

  /**
   * Ends supervision and stops the sidecar, with SIGKILL after `STOP_TIMEOUT_MS`.
   * It closes stdin first, because end-of-file reaches Python even when the direct child process is uv.
   */
  async stop() {
    this.#stopController.abort()
    this.connection?.end()
    await waitWithTimeout(this.#exited, STOP_TIMEOUT_MS)
    this.#child?.kill('SIGKILL')
  }

  /** @param {RpcConnection} connection */
  async #performHandshake(connection) {
    const { port } = await connection.request('hello', {
      protocol: contract.protocol,
      token: this.token,
      config: this.#config,
      profile: this.#ctx.get('profileContext').name,
      secrets: Object.fromEntries(Object.entries(process.env).filter(([name]) => SECRET_VARIABLE_PATTERN.test(name))),
    })
    this.#setStartupOutcome({ connection, port })
  }

  /**
   * Passes `outcome` to pending callers of `waitUntilReady`, and replaces the previous outcome for later callers.
   * @param {{connection: RpcConnection, port: number} | ShimError} outcome
   */
  #setStartupOutcome(outcome) {
    this.#startup.resolve(outcome)
    this.#startup = Promise.withResolvers()
    this.#startup.resolve(outcome)
  }

  /** @param {string} address @param {RpcMethods} methods */
  #attachToCommand(address, methods) {
    // The `agent-lab` command cannot remove its temporary directory if it is killed.
    const temporaryDirectory = process.env.AGENT_LAB_SCRATCH
    if (temporaryDirectory) process.once('exit', () => rmSync(temporaryDirectory, { recursive: true, force: true }))
    // Shells inherit `process.env`. Providers are unaffected: they read their keys from DSH's copy of the launch
    // environment.
    for (const name of process.env.AGENT_LAB_PRIVATE_VARIABLES?.split(' ') ?? []) delete process.env[name]
    const [port, password] = address.split(':')
    const socket = connect({ port: Number(port), host: '127.0.0.1', noDelay: true })
    socket.write(`${password}\n`)
    return new RpcConnection(socket, socket, methods)
  }

  /** @param {RpcMethods} methods */
  #spawnProcess(methods) {
    const { home, dir: profileDirectory } = this.#ctx.get('profileContext')
    const installRecordPath = join(profileDirectory, contract.launch.profileFile)
    const python =
      this.#config.python ??
      process.env.AGENT_LAB_PYTHON ??
      (existsSync(installRecordPath) ? JSON.parse(readFileSync(installRecordPath, 'utf8')).python : undefined)
    const [command, ...args] = python ? [python] : [...contract.launch.uv, '--project', bundleRoot, 'python']
    const inheritedVariables = Object.entries(process.env).filter(
      ([name]) => !SECRET_VARIABLE_PATTERN.test(name) && !HOST_VARIABLE_PATTERN.test(name),
    )
    const child = spawn(command, [...args, '-P', '-m', contract.launch.module], {
      cwd: home,
      env: {
        ...Object.fromEntries(inheritedVariables),
        DSH_HOME: home,
        UV_PROJECT_ENVIRONMENT: join(home, 'agent-lab-venv'),
      },
      windowsHide: true,
    })
    let stderrTail = ''
    child.stderr.setEncoding('utf8').on('data', (/** @type {string} */ text) => {
      process.stderr.write(text)
      stderrTail = (stderrTail + text).slice(-STDERR_TAIL_LENGTH)
    })
    this.#exited = new Promise((resolve) => {
      child.on('error', ({ message: reason }) =>
        resolve(new ShimError('shim.interpreter-failed', { command, reason }, 'sidecar-down')),
      )
      child.once('close', () => resolve(stderrTail.trim()))
    })
    this.#child = child
    return new RpcConnection(child.stdout, child.stdin, methods)
  }
}
