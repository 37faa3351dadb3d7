import { sep } from 'node:path'
import { waitWithTimeout } from './common.mjs'
import { contract } from './contract.mjs'

/** @import { Dsh } from './contract.mjs' */
/**
 * @typedef {object} PendingSnapshot
 * @property {{sessionId: string, turn: number, phase: string, cwd: string}} turn
 * @property {boolean} timedOut Whether a tool ran in the directory before its files were stored.
 * @property {Promise<unknown>} [completion]
 * @property {Promise<unknown>} [writable] Resolves when the directory is stored, which may be before its repository is.
 * @property {boolean} [isWritable]
 */
/**
 * @typedef {object} TurnActivity The tool calls during one turn.
 * @property {unknown[]} otherSessionCalls Those of other sessions in the turn's directory.
 * @property {unknown[]} outsideCalls Those of other sessions elsewhere.
 * @property {(string | undefined)[]} sandboxModes The modes of the session's own calls.
 */

const PHASE_BY_EVENT_TYPE = new Map([
  ['turn/start', 'before'],
  ['turn/end', 'after'],
])

/** @param {string | undefined} path @param {string} directory */
const isWithinDirectory = (path, directory) => (path + sep).startsWith(directory + sep)

/**
 * Requests a snapshot at the start and end of each user turn, and blocks tools in that directory until it is stored.
 * Only the shim can observe whether a tool ran before that, which tools other sessions ran, and what the agent left
 * running, so it reports these to `sidecar`.
 * @param {Dsh} ctx
 * @param {import('./sidecar.mjs').SidecarSupervisor} sidecar
 * @param {(sessionId: string) => boolean} isTrial Identifies trial sessions, which are ignored.
 * @returns {(cwd: string) => Promise<unknown>} A function that waits until the pending snapshots of `cwd` are reported.
 */
export function registerTurnSnapshots(ctx, sidecar, isTrial) {
  /** @type {Set<PendingSnapshot>} */
  const pendingSnapshots = new Set()
  /** Keyed by session id. @type {Map<string, {cwd: string, activity: TurnActivity}>} */
  const activeTurns = new Map()
  /** Maps each subagent that is in a turn to its root session's id. @type {Map<string, string | undefined>} */
  const runningSubagents = new Map()

  /** @param {Dsh} session @returns {string | undefined} */
  const getRootSessionId = (session) =>
    session?.header.origin === 'subagent'
      ? getRootSessionId(ctx.sessions.get(session.header.parentSession))
      : session?.id

  /** @param {string} sessionId */
  const describeBackgroundWork = (sessionId) => ({
    hasRunningSubagent: [...runningSubagents.values()].includes(sessionId),
    runningJobs: (ctx.get('jobs')?.list(sessionId) ?? [])
      .filter((/** @type {Dsh} */ job) => job.owner === sessionId && job.finishedAt === undefined)
      .map((/** @type {Dsh} */ job) => job.label),
  })

  /** @param {PendingSnapshot} snapshot */
  function waitUntilWritable(snapshot) {
    snapshot.writable ??= Promise.race([
      snapshot.completion,
      sidecar.request('turn.waitUntilWritable', snapshot.turn).then(
        (isWritable) => {
          snapshot.isWritable = isWritable === true
          return snapshot.isWritable || snapshot.completion
        },
        () => snapshot.completion,
      ),
    ])
    return snapshot.writable
  }

  ctx.on('session/event', (/** @type {Dsh} */ session, /** @type {Dsh} */ event) => {
    const phase = PHASE_BY_EVENT_TYPE.get(event.type)
    const { cwd, origin } = session.header
    if (phase === 'after') runningSubagents.delete(session.id)
    else if (phase && origin === 'subagent') runningSubagents.set(session.id, getRootSessionId(session))
    if (!phase || !cwd || origin === 'subagent' || isTrial(session.id)) return
    const turn = { sessionId: session.id, turn: event.data.turn, phase, cwd }
    const observations = phase === 'after' && {
      // Without its start, the modes of the turn's calls are unknown.
      ...(activeTurns.get(session.id)?.activity ?? { sandboxModes: [null] }),
      ...describeBackgroundWork(session.id),
    }
    if (phase === 'after') activeTurns.delete(session.id)
    else activeTurns.set(session.id, { cwd, activity: { otherSessionCalls: [], outsideCalls: [], sandboxModes: [] } })
    /** @type {PendingSnapshot} */
    const snapshot = { turn, timedOut: false }
    pendingSnapshots.add(snapshot)
    snapshot.completion = sidecar
      .request('turn.createSnapshot', turn)
      .then((result) => {
        pendingSnapshots.delete(snapshot)
        if (result)
          sidecar.connection?.notify('turn.recordSnapshot', {
            ...turn,
            ...result,
            timedOut: snapshot.timedOut,
            ...observations,
          })
      })
      .catch(() => pendingSnapshots.delete(snapshot))
  })

  ctx.on(
    'tools/pre-execute',
    async (/** @type {Dsh} */ exec, /** @type {() => unknown} */ next) => {
      const session = exec.agent?.session
      if (!session || isTrial(session.id)) return next()
      const blockingSnapshots = [...pendingSnapshots].filter(
        ({ turn, timedOut }) => !timedOut && isWithinDirectory(session.header.cwd, turn.cwd),
      )
      if (blockingSnapshots.length)
        await waitWithTimeout(Promise.all(blockingSnapshots.map(waitUntilWritable)), contract.timeouts.snapshotMs)
      for (const snapshot of blockingSnapshots) snapshot.timedOut ||= !snapshot.isWritable
      for (const [sessionId, { cwd, activity }] of activeTurns) {
        if (sessionId === getRootSessionId(session))
          activity.sandboxModes.push(ctx.get('sandboxPolicy')?.resolve({ session }).mode)
        else if (isWithinDirectory(session.header.cwd, cwd))
          activity.otherSessionCalls.push([exec.name, exec.arguments])
        else if (session.header.cwd) activity.outsideCalls.push([session.header.cwd, exec.name, exec.arguments])
      }
      return next()
    },
    { prepend: true },
  )

  return (cwd) =>
    Promise.all(
      [...pendingSnapshots].filter((snapshot) => snapshot.turn.cwd === cwd).map(({ completion }) => completion),
    )
}
