import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import { isolateSessions } from './isolation.mjs'
import { startMcpServers } from './mcp-servers.mjs'
import { ShimError } from './messages.mjs'
import { serializeSessionLog } from './queries.mjs'
import { extendSystemPrompt } from './system-prompt.mjs'
import { interceptToolCall, registerTrialTools } from './trial-tools.mjs'

/** @import { Dsh } from './contract.mjs' */
/**
 * @typedef {object} AgentSpec
 * @property {string} sessionId
 * @property {string} title
 * @property {{cwd: string, agentPreset: string}} meta
 * @property {object} options
 * @property {[string, object][]} policy Session events that set the sandbox mode and the approval policy.
 * @property {string | null} systemPrompt
 * @property {import('./isolation.mjs').AgentView} view
 * @property {import('./mcp-servers.mjs').McpServer[]} mcpServers The trial's own instances of shared servers.
 * @property {boolean} repeatsApprovals Whether the sidecar decides requests for approval and escalation.
 * @property {string[]} hiddenTools Tools to remove from the agent's tool list.
 * @property {string[]} recordedTools Tools whose results the sidecar supplies from a recording.
 * @property {string[]} confinedTools Tools that run without a request to the sidecar.
 * @property {boolean} recordedModel Whether the sidecar supplies model replies from a recording.
 * @property {string[]} events The event types to forward to the sidecar.
 */
/** @typedef {{spec: AgentSpec, sessionIds: Set<string>, handle?: Dsh, stopped: boolean}} Trial */

const POLL_INTERVAL_MS = 20

/**
 * Starts, prompts and closes trials for the sidecar. A trial is a root agent and its subagents; its id is the root
 * agent's session id.
 */
export class TrialManager {
  /** Has an entry for every root agent and every subagent. @type {Map<string, Trial>} */
  #trialsBySession = new Map()
  #ctx
  #sidecar

  /**
   * @param {Dsh} ctx
   * @param {import('./sidecar.mjs').SidecarSupervisor} sidecar Receives events and supplies recorded output.
   */
  constructor(ctx, sidecar) {
    this.#ctx = ctx
    this.#sidecar = sidecar
    ctx.on('agent/created', (/** @type {Dsh} */ { agent }) => this.#registerAgent(agent))
    ctx.on('session/event', (/** @type {Dsh} */ session, /** @type {Dsh} */ event) => {
      const spec = this.#trialsBySession.get(session.id)?.spec
      if (!spec?.events.includes(event.type)) return
      const line = JSON.stringify(event)
      sidecar.connection?.notify('trial.reportEvent', {
        trial: spec.sessionId,
        sessionId: session.id,
        type: event.type,
        line,
      })
    })
    ctx.on('llm/stream', (/** @type {Dsh} */ options, /** @type {() => AsyncIterable<unknown>} */ next) => {
      const spec = this.#trialsBySession.get(options.sessionId)?.spec
      return spec?.recordedModel ? this.#streamRecordedReply(spec, options, next) : next()
    })
    ctx.on(
      'tools/execute',
      (/** @type {Dsh} */ exec, /** @type {() => unknown} */ next) => {
        const trial = this.#trialsBySession.get(exec.agent?.id)
        return trial ? interceptToolCall(ctx, sidecar, trial, exec, next) : next()
      },
      { prepend: true },
    )
    isolateSessions(ctx, (sessionId) => this.#trialsBySession.get(sessionId ?? '')?.spec.view)
    extendSystemPrompt(ctx, (sessionId) => this.#trialsBySession.get(sessionId)?.spec.systemPrompt)
  }

  /**
   * Returns the id of the trial that contains `sessionId`, or `undefined` if there is none.
   * @param {string} sessionId
   */
  getTrialId(sessionId) {
    return this.#trialsBySession.get(sessionId)?.spec.sessionId
  }

  /**
   * Creates the root agent that `spec` describes.
   * @param {AgentSpec} spec
   */
  async start(spec) {
    const { sessionId, meta, options } = spec
    /** @type {Trial} */
    const trial = { spec, sessionIds: new Set([sessionId]), stopped: false }
    this.#trialsBySession.set(sessionId, trial)
    const setup = async (/** @type {Dsh} */ agentCtx, /** @type {Dsh} */ agent) => {
      await this.#ctx.get('agentPresets').mount(agentCtx, meta.agentPreset)
      await startMcpServers(this.#ctx, agentCtx, meta.agentPreset, spec.mcpServers)
      for (const [type, data] of spec.policy) agent.session.append(type, data)
    }
    try {
      trial.handle = await this.#ctx.agents.create({ sessionId, meta, agentOptions: options, setup })
    } catch (error) {
      this.#trialsBySession.delete(sessionId)
      throw error
    }
    if (trial.stopped) return this.#disposeTrial(trial)
    // An explicit title avoids the model call that would generate one.
    await this.#ctx.get('sessionTitle')?.rename(trial.handle.agent.session, spec.title)
  }

  /**
   * Sends `text` to the trial `sessionId`, and resolves when its root agent and subagents are idle.
   * It also waits up to `backgroundMs` for background jobs. Without a `source`, `text` is a slash command.
   * @param {{sessionId: string, text: string, source: object | null, backgroundMs: number}} params
   */
  async prompt({ sessionId, text, source, backgroundMs }) {
    const trial = this.#trialsBySession.get(sessionId)
    if (!trial || trial.stopped) return
    const { agent } = trial.handle
    if (source) agent.followup({ id: randomUUID(), role: 'user', content: [{ type: 'text', text }], source })
    else if (!(await this.#ctx.get('commands')?.execute(agent, text, [], new AbortController().signal)))
      throw new ShimError('shim.command-unavailable', {
        command: text.split(/\s/)[0],
        preset: trial.spec.meta.agentPreset,
      })
    for (let waitedMs = 0, wasBusy = false; !trial.stopped; await sleep(POLL_INTERVAL_MS)) {
      await agent.whenIdle()
      const isActive = this.#isActive(trial)
      waitedMs = isActive ? 0 : waitedMs + POLL_INTERVAL_MS
      const isBusy = isActive || (waitedMs <= backgroundMs && this.#hasRunningJobs(trial))
      // A subagent or job that has just finished is about to start a new turn, so require two consecutive idle polls.
      if (!isBusy && !wasBusy) return
      wasBusy = isBusy
    }
  }

  /**
   * Cancels the trial `sessionId` with `cause`, flushes its log and disposes of its agent.
   * @param {{sessionId: string, cause: string}} params
   */
  async close({ sessionId, cause }) {
    const trial = this.#trialsBySession.get(sessionId)
    if (!trial || trial.stopped) return { persisted: false }
    trial.stopped = true
    const agent = trial.handle?.agent
    try {
      if (!agent) return { persisted: false }
      const idle = !this.#isActive(trial)
      agent.cancel({ kind: cause })
      await this.#ctx.get('subagents')?.drainDescendants([agent])
      await agent.whenIdle()
      // A scheduled task would resume the session and consume tokens after the trial has ended.
      for (const id of trial.sessionIds) await this.#ctx.get('schedule')?.stopSessionTasks(id)
      const persisted = (await this.#ctx.sessions.flush(agent.session)) === true
      // Return the log now: to read a stored log, DSH scans every project directory, and each trial adds one.
      return { idle, persisted, log: serializeSessionLog(agent.session.header, agent.session.snapshotEvents(0)) }
    } finally {
      await this.#disposeTrial(trial)
    }
  }

  /** Closes every trial, and never rejects. */
  closeAll() {
    return Promise.allSettled(
      [...this.#trialsBySession.values()].map(({ spec }) => this.close({ ...spec, cause: 'user' })),
    )
  }

  /**
   * Disposes of the root agent and unregisters the sessions of `trial`. Does nothing until the root agent exists.
   * @param {Trial} trial
   */
  async #disposeTrial(trial) {
    await trial.handle?.dispose().finally(() => {
      for (const id of trial.sessionIds) this.#trialsBySession.delete(id)
    })
  }

  /** Returns whether `trial` has a running root agent, an armed goal or a live subagent. @param {Trial} trial */
  #isActive({ sessionIds, handle: { agent } }) {
    const goal = this.#ctx.get('goals')?.get(agent)
    if (agent.status === 'running' || (goal?.phase === 'active' && goal.activation === 'armed')) return true
    return [...sessionIds].some((id) => id !== agent.id && this.#ctx.agents.get(id))
  }

  /** @param {Trial} trial */
  #hasRunningJobs({ spec: { sessionId } }) {
    const jobs = this.#ctx.get('jobs')?.list(sessionId) ?? []
    return jobs.some((/** @type {Dsh} */ job) => job.owner === sessionId && job.finishedAt === undefined)
  }

  /** If `agent` belongs to a trial, adds it to that trial and applies the trial's spec. @param {Dsh} agent */
  #registerAgent(agent) {
    const { origin, parentSession } = agent.session.header
    const trial =
      this.#trialsBySession.get(agent.id) ?? (origin === 'subagent' && this.#trialsBySession.get(parentSession))
    if (!trial) return
    const { spec } = trial
    trial.sessionIds.add(agent.id)
    this.#trialsBySession.set(agent.id, trial)
    registerTrialTools(this.#ctx, this.#sidecar, spec, agent)
  }

  /**
   * Yields the chunks of the sidecar's recorded model reply, or of `streamLiveReply` if the sidecar returns `null`.
   * @param {AgentSpec} spec
   * @param {Dsh} options
   * @param {() => AsyncIterable<unknown>} streamLiveReply
   */
  async *#streamRecordedReply(spec, { sessionId, purpose, signal }, streamLiveReply) {
    const aborted = new Promise((resolve) => signal?.addEventListener('abort', () => resolve([]), { once: true }))
    const chunks = await Promise.race([
      this.#sidecar.request('trial.getRecordedReply', { trial: spec.sessionId, sessionId, purpose }),
      aborted,
    ])
    yield* chunks ?? streamLiveReply()
  }
}
