// The entry point of the shim, the part of Agent Lab that runs inside DSH. The application logic is in the Python
// sidecar; the shim executes its requests.
import { getErrorMessage } from './common.mjs'
import { contract } from './contract.mjs'
import { registerProxyRoute } from './proxy.mjs'
import { createQueryMethods } from './queries.mjs'
import { describeRuntime } from './runtime.mjs'
import { SidecarSupervisor } from './sidecar.mjs'
import { registerTools } from './tools.mjs'
import { TrialManager } from './trials.mjs'
import { registerTurnSnapshots } from './turn-snapshots.mjs'

/** @import { Dsh } from './contract.mjs' */
/** @import { RpcMethods } from './rpc.mjs' */

export const name = 'agent-lab'
export const inject = ['agents', 'llm', 'sessions', 'tools']

/**
 * Loads the plugin: starts the sidecar, and registers the event listeners, model tools and HTTP route.
 * @param {Dsh} ctx
 * @param {Record<string, unknown> | undefined} userConfig Overrides the defaults in `plugin.json`.
 */
export function apply(ctx, userConfig) {
  const config = { ...contract.config, ...userConfig }
  const sidecar = new SidecarSupervisor(ctx, config)
  const trials = new TrialManager(ctx, sidecar)
  const waitForSnapshots = registerTurnSnapshots(
    ctx,
    sidecar,
    (sessionId) => trials.getTrialId(sessionId) !== undefined,
  )
  /** @type {RpcMethods} */
  const methods = {
    ...createQueryMethods(ctx, waitForSnapshots),
    ...registerTools(ctx, config, sidecar, trials),
    describeRuntime: (params) => describeRuntime(ctx, params),
    'trial.start': (params) => trials.start(params),
    'trial.prompt': (params) => trials.prompt(params),
    'trial.close': (params) => trials.close(params),
  }

  ctx.effect(() => {
    // The sidecar counts tokens against the budget, so all trials are closed when it disconnects.
    sidecar
      .supervise(methods, () => trials.closeAll())
      .catch((error) => console.error(`agent-lab: ${getErrorMessage(error)}`))
    // Close the trials without waiting for the sidecar to stop: an unloaded plugin no longer intercepts model calls,
    // so the subagents of a recorded trial would call the live model.
    return () => Promise.all([sidecar.stop(), trials.closeAll()])
  })
  ctx.inject(['webServer', 'connection'], (/** @type {Dsh} */ webCtx) => {
    webCtx.effect(() => registerProxyRoute(webCtx, sidecar))
  })
}
