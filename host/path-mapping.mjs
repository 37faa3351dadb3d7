import { cpSync, lstatSync, readlinkSync } from 'node:fs'
import { dirname, isAbsolute, join, parse, sep } from 'node:path'

/**
 * @typedef {object} PathMapping
 * @property {string} path
 * @property {string | null} source What a trial gets for `path`. `null` hides it.
 * @property {number | null} [cutoffMs] Files that have not changed since this time are not mapped.
 */

const MAX_SYMLINKS = 40
const SEPARATORS = process.platform === 'win32' ? /[\\/]/ : '/'
const IGNORES_CASE = process.platform === 'win32' || process.platform === 'darwin'
// The agent learns the random name of such a file from the result that was too long.
const SPILL_FILE = /\/dsh-(?:spill|subprocess)-[^/]+\//

/** @param {string} path @param {string} directory */
export function isWithin(path, directory) {
  if (IGNORES_CASE) return (path + sep).toLowerCase().startsWith((directory + sep).toLowerCase())
  return path.startsWith(directory) && (path.length === directory.length || path[directory.length] === sep)
}

/** @param {string} path */
function tryLstat(path) {
  try {
    return lstatSync(path, { throwIfNoEntry: false })
  } catch {
    return undefined
  }
}

/**
 * Applies the first of `mappings` that contains `path`. Returns `null` if that hides it.
 * @param {PathMapping[]} mappings
 * @param {string} path
 */
export function mapPath(mappings, path) {
  const mapping = mappings.find((candidate) => isWithin(path, candidate.path))
  if (!mapping) return path
  const mappedPath = mapping.source && mapping.source + path.slice(mapping.path.length)
  if (typeof mapping.cutoffMs === 'number' && path !== mapping.path && !tryLstat(String(mappedPath))?.isFile()) {
    const status = tryLstat(path)
    if (status && (status.ctimeMs < mapping.cutoffMs || (status.isFile() && SPILL_FILE.test(path)))) return path
  }
  return mappedPath
}

/**
 * Returns `realPath`, or a copy of it if it is a file that a cutoff of `mappings` left unmapped. DSH lets the file
 * tools write in /tmp, and that file is the user's.
 * @param {PathMapping[]} mappings
 * @param {string} realPath A result of `resolveMappedPath`.
 */
export function copyUnmappedFile(mappings, realPath) {
  const { path, source, cutoffMs } = mappings.find((candidate) => isWithin(realPath, candidate.path)) ?? {}
  if (typeof cutoffMs !== 'number' || !path || !source || isWithin(realPath, source)) return realPath
  if (SPILL_FILE.test(realPath) || !tryLstat(realPath)?.isFile()) return realPath
  const copyPath = source + realPath.slice(path.length)
  cpSync(realPath, copyPath, { preserveTimestamps: true })
  return copyPath
}

/**
 * Resolves the absolute `path` as a process would whose file system has `mappings` as mounts.
 * Returns the real path of the file that it gets, or `null` if that is hidden.
 * @param {PathMapping[]} mappings Longer paths come first.
 * @param {string} path
 */
export function resolveMappedPath(mappings, path) {
  // The path of a mapping is real, so none of its components has to be read.
  let current = mappings.find((mapping) => isWithin(path, mapping.path))?.path ?? parse(path).root
  const parts = path.slice(current.length).split(SEPARATORS)
  for (let linkCount = 0, part = parts.shift(); part !== undefined; part = parts.shift()) {
    if (!part) continue
    current = join(current, part)
    const realPath = mapPath(mappings, current)
    if (!realPath || !tryLstat(realPath)?.isSymbolicLink()) continue
    if (++linkCount > MAX_SYMLINKS) return null
    const target = readlinkSync(realPath)
    const { root } = parse(target)
    current = isAbsolute(target) ? root : dirname(current)
    parts.unshift(...target.slice(root.length).split(SEPARATORS))
  }
  return mapPath(mappings, current)
}
