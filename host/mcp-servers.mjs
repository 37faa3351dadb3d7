import { getErrorMessage } from './common.mjs'
import { ShimError } from './messages.mjs'
import { findPresetMount, listPluginEntries } from './runtime.mjs'

/** @import { Dsh } from './contract.mjs' */
/** @typedef {{serverName: string, command: string, args: string[], env: object, cwd: string}} McpServer */

const RESOURCE_TOOL = /^(?:list|read)_mcp_resource/

/**
 * Starts `servers` for the agent of `agentCtx` alone. Their tools shadow those of the servers of the same names that
 * the profile or `preset` shares between sessions.
 * @param {Dsh} ctx
 * @param {Dsh} agentCtx
 * @param {string} preset
 * @param {McpServer[]} servers
 */
export function startMcpServers(ctx, agentCtx, preset, servers) {
  return Promise.all(
    servers.map(async (server) => {
      const { serverName } = server
      const { fiber, options } = listPluginEntries(ctx, preset).findLast(
        (entry) => entry.fiber.config?.serverName === serverName,
      )
      const plugin = await ctx.get('loader').import(options.name)
      try {
        await agentCtx.plugin(plugin, { ...fiber.config, ...server, failOnStartupError: true })
      } catch (/** @type {Dsh} */ error) {
        throw new ShimError('shim.mcp-server-failed', { serverName, reason: getErrorMessage(error.cause ?? error) })
      }
    }),
  )
}

/**
 * Executes `exec` on the one of `servers` that it addresses, or calls `next` if it addresses none.
 * A subagent does not inherit the servers of `rootAgent`, and no call may fall back to a shared server.
 * @param {Dsh} ctx
 * @param {Dsh} rootAgent
 * @param {McpServer[]} servers
 * @param {Dsh} exec
 * @param {() => unknown} next
 */
export async function callMcpServer(ctx, rootAgent, servers, exec, next) {
  const { name, arguments: args } = exec
  const isResourceCall = RESOURCE_TOOL.test(name)
  const server = servers.find(({ serverName }) =>
    isResourceCall ? args?.server === serverName : name.startsWith(`mcp__${serverName}__`),
  )
  if (!server) return next()
  const tool = ctx.tools.get(name, rootAgent)
  const sharedScope = findPresetMount(ctx, rootAgent.session.header.agentPreset)?.key
  if (!tool || (!isResourceCall && tool === ctx.tools.get(name, sharedScope)))
    throw new ShimError('shim.mcp-tool-missing', { serverName: server.serverName, name })
  if (exec.agent === rootAgent) return next()
  const value = await tool.execute(args, isResourceCall ? { ...exec, agent: rootAgent } : exec)
  return ctx.tools.createSuccessResult(exec, tool, value)
}
