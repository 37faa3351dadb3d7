/**
 * Returns the message of `error`, or its string form if it is not an `Error`.
 * @param {unknown} error
 */
export const getErrorMessage = (error) => (error instanceof Error ? error.message : String(error))

/**
 * Settles like `promise`, or resolves to `undefined` if `timeoutMs` elapses first.
 * @template T
 * @param {Promise<T>} promise
 * @param {number} timeoutMs
 * @returns {Promise<T | undefined>}
 */
export function waitWithTimeout(promise, timeoutMs) {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(resolve, timeoutMs, undefined)
    promise.then(resolve, reject).finally(() => clearTimeout(timer))
  })
}
