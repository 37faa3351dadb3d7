import { readFileSync } from 'node:fs'
import { fileURLToPath } from 'node:url'

/** Any DSH object. DSH publishes no types for plugins that are loaded by path. @typedef {any} Dsh */

/** The absolute path of the directory that contains `plugin.json` and the Python project. */
export const bundleRoot = fileURLToPath(new URL('..', import.meta.url))

/**
 * The parsed `plugin.json`: the constants that the shim and the sidecar share.
 * @type {typeof import('../plugin.json')}
 */
export const contract = JSON.parse(readFileSync(new URL('../plugin.json', import.meta.url), 'utf8'))
