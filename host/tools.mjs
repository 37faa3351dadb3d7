import { randomUUID } from 'node:crypto'
import { contract } from './contract.mjs'

/** @import { Dsh } from './contract.mjs' */
/** @import { RpcMethods } from './rpc.mjs' */

/**
 * Returns the session settings of the `agent` that called an experiment tool.
 * @param {Dsh} ctx
 * @param {Dsh} agent
 */
function describeCaller(ctx, { ctx: agentCtx, session, options }) {
  const policy = ctx.get('sandboxPolicy')
  return {
    sessionId: session.id,
    cwd: session.header.cwd,
    preset: ctx.get('agentPresets')?.composedPreset(agentCtx),
    depth: Math.max(session.header.delegationDepth ?? 0, options.subagentDepth ?? 0),
    route: { ...(session.requestHeader()?.config ?? options), maxTokens: options.maxTokens },
    sandboxMode: policy?.resolve({ session }).mode,
  }
}

/**
 * Registers the experiment tools, and returns the RPC methods that report a registration error and unregister them.
 * Registration is synchronous, so that sessions created while the sidecar starts also have the tools.
 * The sidecar validates `config` later, and unregisters the tools if it is invalid.
 * @param {Dsh} ctx
 * @param {Record<string, any>} config The plugin configuration, which enables and names the tools.
 * @param {import('./sidecar.mjs').SidecarSupervisor} sidecar
 * @param {import('./trials.mjs').TrialManager} trials
 * @returns {RpcMethods}
 */
export function registerTools(ctx, config, sidecar, trials) {
  /** @type {(() => void)[]} */
  const disposers = []
  /** @type {string | undefined} */
  let registrationError

  /** @param {string} tool @param {unknown} args @param {Dsh} exec */
  async function callTool(tool, args, { agent, signal }) {
    const { connection } = await sidecar.waitUntilReady()
    signal.throwIfAborted()
    const id = randomUUID()
    const cancelCall = () => connection.notify('experiment.cancel', { id })
    signal.addEventListener('abort', cancelCall)
    const caller = { ...describeCaller(ctx, agent), trial: trials.getTrialId(agent.id) }
    return connection
      .request('experiment.call', { id, tool, args, caller })
      .catch((error) => (signal.aborted ? {} : Promise.reject(error))) // DSH then reports the call as aborted.
      .finally(() => signal.removeEventListener('abort', cancelCall))
  }

  try {
    for (const [tool, { nameSetting, description, parameters }] of Object.entries(
      config.experimentTools ? contract.tools : {},
    )) {
      const output = {
        schema: { type: 'object' },
        render: (/** @type {unknown} */ _, /** @type {object} */ value) => [
          { type: 'text', text: JSON.stringify(value, null, 1) },
        ],
      }
      const execute = (/** @type {unknown} */ args, /** @type {Dsh} */ exec) => callTool(tool, args, exec)
      disposers.push(ctx.tools.register({ name: config[nameSetting], description, parameters, output, execute }))
    }
  } catch (error) {
    registrationError = String(error)
  }

  return {
    'tools.getRegistrationError': () => registrationError,
    'tools.unregister'({ reason }) {
      for (const dispose of disposers.splice(0)) dispose()
      console.error(`agent-lab: ${reason}`)
    },
  }
}
