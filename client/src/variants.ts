// A variant key has the format `provider/model@effort#preset+label`. The preset and the label are optional.

/** Splits `key` into its components. A `key` in any other format is returned as the model. */
export function parseVariantKey(key: string) {
  const [, provider = '', model = key, effort = 'default', preset, label] =
    /^([^/]+)\/([^#+]+)@([^@#+]+)(?:#([^+]+))?(?:\+(.+))?$/.exec(key) ?? []
  return { provider, model, effort, preset, label }
}

/** Returns `key` without its provider, which rarely distinguishes variants and would cause the rest to be truncated. */
export const stripProvider = (key: string) => key.slice(key.indexOf('/') + 1)

/**
 * Adds `#standard` to a `key` that has no preset. A column key omits the standard preset, whereas a request that omits
 * the preset inherits the baseline's.
 */
export const addDefaultPreset = (key: string) => key.replace(/^[^#+]*(?=\+|$)/, '$&#standard')
