import { ShimError } from './messages.mjs'
import { FIBER_STATE_ACTIVE, PluginInspector } from './plugin-status.mjs'

/** @import { Dsh } from './contract.mjs' */
/** @import { RpcMethods } from './rpc.mjs' */

/**
 * Serializes `header` and `events` as a DSH session log: JSON Lines, without a trailing newline.
 * @param {object} header
 * @param {object[]} events
 */
export const serializeSessionLog = (header, events) =>
  [{ type: 'session', ...header }, ...events].map((record) => JSON.stringify(record)).join('\n')

/**
 * Creates the read-only RPC methods with which the sidecar queries DSH.
 * @param {Dsh} ctx
 * @param {(cwd: string) => Promise<unknown>} waitForSnapshots Waits for the pending snapshots of `cwd`.
 * @returns {RpcMethods}
 */
export function createQueryMethods(ctx, waitForSnapshots) {
  const appReady = new Promise((resolve) => ctx.get('appReady').onReady(resolve))
  const plugins = new PluginInspector(ctx)

  /** @param {string} sessionId */
  async function readSession(sessionId) {
    const liveSession = ctx.sessions.get(sessionId)
    if (liveSession) return { header: liveSession.header, events: liveSession.snapshotEvents(0) }
    const storedSession = await ctx.get('sessionPersistence').open(sessionId, 'read')
    try {
      return { header: storedSession.header, events: (await storedSession.read()).events }
    } finally {
      await storedSession.close()
    }
  }

  return {
    async getCatalog() {
      await appReady
      const presets = ctx.get('agentPresets')
      const modelCatalog = await ctx.get('sessionController')?.modelCatalog()
      if (!presets || !modelCatalog) throw new ShimError('shim.unsupported-profile')
      return {
        ...modelCatalog,
        providers: ctx.llm.listProviders(),
        presets: await plugins.listPresets(),
        defaultPreset: presets.defaultId,
        profile: ctx.get('profileContext').name,
      }
    },
    async listPlugins() {
      await appReady
      return plugins.listPlugins()
    },
    async listPresetTools({ preset }) {
      await appReady
      const presets = ctx.get('agentPresets')
      const entries = [...ctx.get('loader').entries()]
      const { content } = await presets.readDocument(preset)
      const scope = await presets.acquireScope(preset)
      try {
        const composition = presets.inspectCompositions().findLast((/** @type {Dsh} */ { id }) => id === preset)
        return {
          names: ctx.tools.schemas(scope.key).map((/** @type {Dsh} */ tool) => tool.name),
          modules: [
            ...entries.filter((entry) => entry.fiber?.state === FIBER_STATE_ACTIVE).map((entry) => entry.options.name),
            ...composition.modules.map((/** @type {Dsh} */ { moduleName }) => moduleName),
          ],
          mcpServers: [
            ...entries.filter((entry) => !entry.disabled).map((entry) => entry.options.config?.serverName),
            ...[...content.matchAll(/serverName: ['"]?([\w-]+)/g)].map((match) => match[1]),
          ].filter((name) => typeof name === 'string'),
        }
      } finally {
        await scope[Symbol.asyncDispose]()
      }
    },
    async listSessions() {
      await appReady
      return (await ctx.get('sessionController').list({})).items.map((/** @type {Dsh} */ item) => ({
        ...item,
        projections: undefined,
        title: item.projections?.values.title,
      }))
    },
    async readSessionLog({ sessionId }) {
      const { header, events } = await readSession(sessionId)
      await waitForSnapshots(header.cwd)
      return serializeSessionLog(header, events)
    },
    async confineCommand({ argv, workspaceRoot }) {
      await appReady
      return (await ctx.get('sandbox').confine(argv, { mode: 'workspace-write', workspaceRoot })).argv
    },
    getEnvironment: () => process.env,
    async getLoginUrl() {
      await appReady
      return ctx.get('connection').authenticatedUrl(ctx.get('webServer').getOrigin())
    },
  }
}
