import { AsyncLocalStorage } from 'node:async_hooks'
import { isAbsolute, resolve, sep } from 'node:path'
import { copyUnmappedFile, isWithin, mapPath, resolveMappedPath } from './path-mapping.mjs'
import { wrapServiceMethod } from './service-methods.mjs'

/** @import { Dsh } from './contract.mjs' */
/** @import { PathMapping } from './path-mapping.mjs' */
/**
 * @typedef {object} AgentView What the agents of a trial see. The sidecar computes it.
 * @property {string} root The root of the copy.
 * @property {PathMapping[]} mappings For the file tools.
 * @property {string} missingPath A path that does not exist and cannot be created, to resolve hidden paths to.
 * @property {PathMapping[]} relocations Where the sandbox has those of DSH's programs that are in hidden directories.
 * @property {string[]} mountOptions For bubblewrap. Empty if the sandbox cannot mount.
 * @property {string[]} searchRunner The command that confines ripgrep, without `mountOptions`.
 * @property {Record<string, string>} environment Variables to override in shells.
 * @property {string[]} escalatedMountOptions
 * @property {Record<string, string>} escalatedEnvironment
 */

const escalation = new AsyncLocalStorage()

/**
 * Calls `executeTool`, which can then write in the entire copy and in the package caches of its trial.
 * @template T
 * @param {() => T} executeTool
 */
export const runEscalated = (executeTool) => escalation.run(true, executeTool)

/**
 * Applies a view to the shells, programs, searches and file tools of individual sessions. DSH has no setting for reads.
 * @param {Dsh} ctx
 * @param {(sessionId: string | undefined) => AgentView | undefined} getView Returns a session's view, if it has one.
 */
export function isolateSessions(ctx, getView) {
  const getCallerView = () => getView(ctx.agents.currentInitiator()?.id)

  wrapServiceMethod(ctx, 'sandboxPolicy', 'resolve', (resolvePolicy, request) => {
    const policy = resolvePolicy(request)
    const view = escalation.getStore() && getView(policy.sessionId)
    return view ? { ...policy, workspaceRoot: view.root } : policy
  })
  wrapServiceMethod(ctx, 'sandbox', 'confine', async (confine, argv, policy, signal) => {
    const view = getView(policy.sessionId)
    if (!view) return confine(argv, policy, signal)
    const confined = await confine(relocatePrograms(view, argv), policy, signal)
    const options = escalation.getStore() ? view.escalatedMountOptions : view.mountOptions
    return { ...confined, argv: confined.argv.toSpliced(-argv.length - 1, 0, ...options) }
  })
  wrapServiceMethod(ctx, 'subprocess', 'spawn', (spawn, spec) => {
    const view = getCallerView()
    if (!view) return spawn(spec)
    // A directory that a trial has created does not exist at the original's path until the sandbox has started.
    const mappedCwd = spec.cwd && resolveMappedPath(view.mappings, resolve(spec.cwd))
    const cwd = mappedCwd && isWithin(mappedCwd, view.root) ? mappedCwd : spec.cwd
    // DSH runs ripgrep outside its sandbox.
    const argv = spec.argv[1] === '--no-config' ? confineSearch(view, spec.argv, cwd) : spec.argv
    return spawn({ ...spec, argv, cwd })
  })
  wrapServiceMethod(ctx, 'fs', 'resolve', async (resolveTarget, path, options) => {
    const view = getCallerView()
    if (!view || !path.trim()) return resolveTarget(path, options)
    const displayPath = getAbsolutePath(options?.cwd ?? process.cwd(), path)
    const realPath = resolveMappedPath(view.mappings, displayPath) ?? view.missingPath
    return { ...(await resolveTarget(copyUnmappedFile(view.mappings, realPath), options)), displayPath }
  })
  wrapServiceMethod(ctx, 'fs', 'processPath', (getProcessPath, target) => {
    const path = getProcessPath(target)
    const temp = getCallerView()?.mappings.find(({ cutoffMs }) => typeof cutoffMs === 'number')
    return temp?.source && isWithin(path, temp.source) ? temp.path + path.slice(temp.source.length) : path
  })
  wrapServiceMethod(ctx, 'fs', 'listDir', async (listDirectory, target, signal) => {
    const view = getCallerView()
    const entries = await listDirectory(target, signal)
    if (!view) return entries
    return entries.flatMap((/** @type {Dsh} */ entry) => {
      const targetKey = resolveMappedPath(view.mappings, entry.target.displayPath)
      return targetKey ? [{ ...entry, target: { ...entry.target, targetKey } }] : []
    })
  })
  // DSH's `shellEnv` registry accepts only `DSH_*` names, and a persistent shell does not read it.
  wrapServiceMethod(ctx, 'shellEnv', 'collect', (collect, exec) => {
    const view = getView(exec.agent?.id)
    return { ...collect(exec), ...view?.environment, ...(escalation.getStore() && view?.escalatedEnvironment) }
  })
  wrapServiceMethod(ctx, 'subprocess', 'spawnTerminal', (spawn, options) => {
    const view = getView(options.env?.DSH_SESSION_ID)
    return spawn(view ? { ...options, env: { ...view.environment, ...options.env } } : options)
  })
}

/** As in DSH, `..` is retained, because it may follow a symlink. @param {string} cwd @param {string} path */
function getAbsolutePath(cwd, path) {
  const joined = isAbsolute(path) ? path : cwd + sep + path
  return sep === '/' && joined.split(sep).includes('..') ? joined : resolve(cwd, path)
}

/** @param {AgentView} view @param {string[]} argv */
function relocatePrograms({ relocations }, argv) {
  return argv.map((argument) => {
    const relocation = relocations.find(({ source }) => source && isWithin(argument, source))
    return relocation ? relocation.path + argument.slice(relocation.source?.length) : argument
  })
}

/**
 * Returns the ripgrep command `argv`, which runs in `cwd`, restricted to `view`.
 * @param {AgentView} view
 * @param {string[]} argv It ends with `--` and a path, unless it searches `cwd`.
 * @param {string} cwd
 */
function confineSearch(view, argv, cwd) {
  const hasPath = argv.at(-2) === '--'
  const path = getAbsolutePath(cwd, hasPath ? String(argv.at(-1)) : '.')
  const realPath = resolveMappedPath(view.mappings, path) ?? view.missingPath
  if (view.mountOptions.length) {
    // The sandbox has an empty /tmp, where the file tools have spill files and the trial's own.
    const tempMount = isWithin(resolve(path), '/tmp') ? ['--ro-bind-try', realPath, resolve(path)] : []
    const command = relocatePrograms(view, argv.slice(0, 1)).concat(argv.slice(1))
    return [...view.searchRunner, ...tempMount, ...view.mountOptions, '--', ...command]
  }
  const exclusions = view.mappings
    .filter((mapping) => isWithin(mapping.path, realPath) && mapPath(view.mappings, mapping.path) !== mapping.path)
    .map((mapping) => `--glob=!**${mapping.path.replaceAll(sep, '/').replace(/[*?[\]{}]/g, '[$&]')}`)
  if (realPath === resolve(path) && !exclusions.length) return argv
  return [...(hasPath ? argv.slice(0, -2) : argv), ...exclusions, '--', realPath]
}
