import { setTimeout as sleep } from 'node:timers/promises'
import { getErrorMessage } from './common.mjs'
import { findPresetMount } from './runtime.mjs'

/** @import { Dsh } from './contract.mjs' */

export const FIBER_STATE_ACTIVE = 2
const MCP_CLIENT_MODULE = '@deepseek-ai/dsh-mcp-client'
const MCP_FAILURE_PATTERN = /^mcp-client\(([\w-]+)\): connection attempt failed: (.*)/s
const LOG_LEVEL_WARNING = 2
/** DSH makes its second connection attempt 500 ms after the first. */
const MCP_RETRY_TIMEOUT_MS = 1500
const POLL_INTERVAL_MS = 50

/**
 * Returns the keys that the Schemastery `schema` of a plugin's configuration declares, or `null` if it allows any.
 * @param {Dsh} schema
 * @returns {string[] | null}
 */
function listConfigKeys(schema) {
  if (schema?.type === 'object') return Object.keys(schema.dict ?? {})
  if (schema?.type !== 'union' && schema?.type !== 'intersect') return null
  const keys = schema.list.flatMap(listConfigKeys)
  return keys.includes(null) ? null : [...new Set(keys)]
}

/** Reports whether the plugins of the profile and of the presets work. */
export class PluginInspector {
  /** The last connection error of each MCP server, which DSH only logs. @type {Map<string, string>} */
  #mcpErrors = new Map()
  #ctx

  /** @param {Dsh} ctx */
  constructor(ctx) {
    this.#ctx = ctx
    ctx.logger.exporter({
      levels: { default: LOG_LEVEL_WARNING },
      export: (/** @type {Dsh} */ { args: [text] }) => {
        const match = typeof text === 'string' && MCP_FAILURE_PATTERN.exec(text)
        if (match) this.#mcpErrors.set(match[1], match[2])
      },
    })
  }

  /** Returns the status of each plugin of the profile, and of each preset that is mounted. */
  async listPlugins() {
    const generations = [...(this.#ctx.get('agentPresets')?.generations.values() ?? [])]
    const mounts = [{ tree: this.#ctx.get('loader') }, ...generations.map(({ mount }) => mount)]
    const statuses = mounts.flatMap(({ tree, presetId, key }) =>
      [...tree.entries()].map(async (entry) => ({
        id: entry.options.id,
        name: entry.options.name,
        problem: await this.#diagnosePlugin(entry, key).catch(getErrorMessage),
        preset: presetId,
        configKeys: listConfigKeys(entry.fiber?.runtime?.Config),
        effects: entry.fiber?.getEffects().map((/** @type {Dsh} */ { label }) => label),
      })),
    )
    return Promise.all(statuses)
  }

  /** Returns the presets. Unlike DSH, it reports one as broken if an MCP server in it is not connected. */
  async listPresets() {
    const presets = await this.#ctx.get('agentPresets').list()
    return Promise.all(
      presets.map(async (/** @type {Dsh} */ preset) => {
        const mount = findPresetMount(this.#ctx, preset.id)
        if (preset.broken || !mount) return preset
        const problems = [...mount.tree.entries()].map((entry) => this.#diagnoseMcpServer(entry, mount.key))
        return { ...preset, broken: (await Promise.all(problems)).find(Boolean) }
      }),
    )
  }

  /**
   * Returns the reason that `entry` is not running, or `null` if it is running.
   * Rethrows the error with which its plugin failed to load.
   * @param {Dsh} entry
   * @param {object | undefined} scope The key of its preset's scope.
   */
  async #diagnosePlugin(entry, scope) {
    if (entry.disabled) return 'disabled'
    if (entry.fiber?.state === FIBER_STATE_ACTIVE) return this.#diagnoseMcpServer(entry, scope)
    await (entry.fiber?.uid ? entry.fiber.await() : this.#ctx.get('loader').import(entry.options.name))
    const missingServices = Object.keys(entry.fiber?.inject ?? {}).filter(
      (name) => entry.fiber.ctx.get(name) === undefined,
    )
    return missingServices.length ? `it waits for the service ${missingServices.join(', ')}` : 'it did not start'
  }

  /**
   * Returns why `entry` is an MCP client without a connection, or else `null`. DSH counts such a plugin as active.
   * @param {Dsh} entry
   * @param {object | undefined} scope
   */
  async #diagnoseMcpServer(entry, scope) {
    if (entry.options.name !== MCP_CLIENT_MODULE || entry.fiber?.state !== FIBER_STATE_ACTIVE) return null
    const { serverName } = entry.fiber.config
    for (let waitedMs = 0; !(await this.#isConnected(serverName, scope)); waitedMs += POLL_INTERVAL_MS) {
      // The first attempt may have failed before this plugin was loaded, so wait for the error of the next one.
      if (!this.#mcpErrors.has(serverName) && waitedMs >= MCP_RETRY_TIMEOUT_MS)
        this.#mcpErrors.set(serverName, 'no reply')
      const error = this.#mcpErrors.get(serverName)
      if (error) return `the MCP server ${serverName} is not connected (${error})`
      await sleep(POLL_INTERVAL_MS)
    }
    return null
  }

  /**
   * A server may have resources but no tools. The request is aborted in advance, so that it is never sent.
   * @param {string} serverName
   * @param {object | undefined} scope
   */
  async #isConnected(serverName, scope) {
    const resources = this.#ctx.get('mcpResources')
    if (!resources) {
      const tools = this.#ctx.tools.schemas(scope)
      return tools.some((/** @type {Dsh} */ { name }) => name.startsWith(`mcp__${serverName}__`))
    }
    try {
      await resources.request(serverName, { method: 'resources/list' }, { agent: scope, signal: AbortSignal.abort() })
      return true
    } catch (error) {
      return !getErrorMessage(error).endsWith('server is disconnected')
    }
  }
}
