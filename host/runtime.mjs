import { isAbsolute, resolve } from 'node:path'

/** @import { Dsh } from './contract.mjs' */

/**
 * Describes what the sidecar needs to isolate an agent with `preset`: DSH's programs, skills and stdio MCP servers.
 * @param {Dsh} ctx
 * @param {{preset: string | null}} params
 */
export function describeRuntime(ctx, { preset }) {
  const configs = listPluginEntries(ctx, preset).map((entry) => entry.fiber.config ?? {})
  return {
    programs: [process.execPath, process.argv[1]].filter((path) => path && isAbsolute(path)),
    skillDirectories: configs.flatMap((config) => config.customSkillDirs ?? []).map((path) => resolve(path)),
    mcpServers: configs.filter((config) => config.transport === 'stdio' && config.serverName),
  }
}

/**
 * Returns the mount of the current revision of `preset`.
 * @param {Dsh} ctx
 * @param {string | null} preset
 */
export const findPresetMount = (ctx, preset) =>
  [...ctx.get('agentPresets').generations.values()].findLast(({ mount }) => mount.presetId === preset)?.mount

/**
 * Returns the loaded plugins of the profile and of `preset`.
 * @param {Dsh} ctx
 * @param {string | null} preset
 */
export const listPluginEntries = (ctx, preset) =>
  [...ctx.get('loader').entries(), ...(findPresetMount(ctx, preset)?.tree.entries() ?? [])].filter(
    (entry) => !entry.disabled && entry.fiber,
  )
